"""One pipeline, from files to batches.

1. Source: `sources` finds the files, with a module for each format.
2. Listing: the source names each image's class, split and site, and `assembly` numbers them.
3. Cache: the images are decoded once, and every process maps the result.
4. Partition: `partitioners` gives each client its rows.
5. Batches: `resident` keeps the images on the accelerator, and `examples` batches them.
"""
