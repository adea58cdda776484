// What the kernels that fuse several layers share. Channels come in multiples of 16.

// A call of products.c that lacks only its operands.
typedef struct {
    int (*multiply)(const void *, const void *, long, const float *, const float *, float *);
    const void *shape, *terms;
    int64_t count;
} Product;

INLINE int run(Product product, const float *left, const float *right, float *result) {
    return product.multiply(product.shape, product.terms, product.count, left, right, result);
}

// Zeroes `values` where a ReLU with this input or output is shut. A NaN passes, as in torch.
INLINE Wide gated(Wide values, Wide by) {
    const __auto_type is_shut = by <= 0;
    return (Wide)((__typeof__(is_shut))values & ~is_shut);
}

// Adds a bias and applies a ReLU, in place.
static inline void activate(long pixels, long channels, const float *bias, float *maps) {
    for (; pixels--; maps += channels)
        for (long c = 0; c < channels; c += WIDE_LANES) {
            const Wide sum = WIDE(maps + c) + WIDE(bias + c);
            WIDE(maps + c) = gated(sum, sum);
        }
}

// Takes gradients back through `activate`, and adds to those of the bias.
static inline void deactivate(long pixels, long channels, const float *maps, const float *grads,
                              float *grad_sums, float *grad_bias) {
    for (long at = 0; at < pixels * channels; at += channels)
        for (long c = 0; c < channels; c += WIDE_LANES) {
            const Wide grad = gated(WIDE(grads + at + c), WIDE(maps + at + c));
            WIDE(grad_sums + at + c) = grad;
            WIDE(grad_bias + c) += grad;
        }
}

// Allocates floats on whole cache lines, with room for one vector more.
static inline float *scratch(long count) { return aligned_alloc(64, (count / 16 + 2) * 64); }
