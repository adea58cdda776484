name: nested
server: methods.Nested
client: methods.NestedClient
