"""The kernels' C source, in strings because Flower's bundles cannot hold a .c file.

All maps are channels-last. The vectors are GCC's and Clang's own, so the source suits any CPU.
"""
