"""Turns files into batches, in one pipeline.

1. `sources` finds the files, and lists each example's target, split and site.
2. `decoding` settles a size and a pixel range, and decodes each image.
3. `numbering` numbers the classes and sites, and `splits` sets test rows aside, by what they are.
4. `partitions` gives each client its rows.
5. `batches` keeps the examples on the accelerator, and batches them.

`inputs` says what a network takes. Tables and signals skip the second step: `measurements` keeps
their raw values, and `encoded` scales them for a run. `strata` makes classes of other targets.

`identities` and `grouping` say what an example is and which stay together, `holdout` chooses among
them, and `history` keeps them where a run has put them.

`loading` runs the first three steps once, and `cache` keeps the result for every process to map.
"""
