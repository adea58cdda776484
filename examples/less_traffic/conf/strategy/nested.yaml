name: nested
title: Nested widths
server: methods.Nested
client: methods.NestedClient
