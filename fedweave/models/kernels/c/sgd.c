// SGD with momentum and weight decay on a list of tensors, and the norm that clips their gradients.

#include "vectors.h"

#define RUN 4096  // values whose squares are summed as floats, before a double takes the sum over

double sum_of_squares(long tensors, const long *sizes, const float *const *grads) {
    double total = 0;
    for (long t = 0; t < tensors; t++) {
        const float *grad = grads[t];
        long at = 0;
        while (at + 4 * WIDE_LANES <= sizes[t]) {
            Wide sums[4] = {0};
            for (long end = MIN(at + RUN, sizes[t]); at + 4 * WIDE_LANES <= end;)
                UNROLLED for (int v = 0; v < 4; v++, at += WIDE_LANES)
                    sums[v] += WIDE(grad + at) * WIDE(grad + at);
            const Wide sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
            for (int lane = 0; lane < WIDE_LANES; lane++) total += sum[lane];
        }
        for (; at < sizes[t]; at++) total += (double)grad[at] * grad[at];
    }
    return total;
}

#define DESCEND(Type, at)                                              \
    do {                                                               \
        Type change = *(const Type *)(grad + at) * scale;              \
        if (decay) change += *(Type *)(value + at) * decay;            \
        if (!starts) change += *(Type *)(velocity + at) * momentum;    \
        if (momentum) *(Type *)(velocity + at) = change;               \
        *(Type *)(value + at) -= change * rate;                        \
    } while (0)

// The gradients count `scale` times. The velocities are not read if it `starts`, as it must without
// momentum, and then they are not written either. Each tensor's begin at a multiple of 16.
void descend(long tensors, const long *sizes, const float *const *grads, float *const *values,
             float *velocities, int starts, float scale, float rate, float momentum,
             float decay) {
    for (long t = 0; t < tensors; t++) {
        const float *grad = grads[t];
        float *value = values[t], *velocity = velocities;
        long at = 0;
        for (const long size = sizes[t]; at + WIDE_LANES <= size; at += WIDE_LANES)
            DESCEND(Wide, at);
        for (; at < sizes[t]; at++) DESCEND(float, at);
        if (momentum) velocities += PARTS(sizes[t], 16) * 16;
    }
}
