// A linear head under the mean cross-entropy: the loss and all its gradients, in one pass.
//
// The macros FEATURES and CLASSES are the head's sizes.

#include <math.h>

#include "vectors.h"

#define WHOLE (FEATURES / WIDE_LANES * WIDE_LANES)

INLINE float dot(const float *left, const float *right) {
    Wide sums = {0};
    for (int k = 0; k < WHOLE; k += WIDE_LANES) sums += WIDE(left + k) * WIDE(right + k);
    UNROLLED for (int done = 1; done < WIDE_LANES; done *= 2)
        sums = ZIP(sums, sums, 0) + ZIP(sums, sums, WIDE_LANES / 2);
    float sum = sums[0];
    for (int k = WHOLE; k < FEATURES; k++) sum += left[k] * right[k];
    return sum;
}

INLINE void add_times(float factor, const float *restrict row, float *restrict sums) {
    for (int k = 0; k < WHOLE; k += WIDE_LANES) WIDE(sums + k) += WIDE(row + k) * factor;
    for (int k = WHOLE; k < FEATURES; k++) sums[k] += row[k] * factor;
}

// Adds the examples' losses to `total`. `offsets` are added to the scores, and may be null.
// `scores` is room for one example's. Returns `count`, or the place of a label that is no class.
long cross_entropy(long count, const float *features, const int64_t *labels, float *total,
                   const float *offsets, const float *weights, const float *biases, float *scores,
                   float *grad_features, float *grad_weights, float *grad_biases) {
    for (long n = 0; n < count; n++)
        if (labels[n] < 0 || labels[n] >= CLASSES) return n;
    float loss = 0;
    memset(grad_features, 0, count * FEATURES * sizeof(float));
    memset(grad_weights, 0, sizeof(float) * CLASSES * FEATURES);
    memset(grad_biases, 0, sizeof(float) * CLASSES);
    for (long n = 0; n < count; n++, features += FEATURES, grad_features += FEATURES) {
        float best = -INFINITY, sum = 0;
        for (long c = 0; c < CLASSES; c++) {
            scores[c] = biases[c] + dot(features, weights + c * FEATURES);
            if (offsets) scores[c] += offsets[c];
            best = MAX(best, scores[c]);
        }
        const float lead = best - scores[labels[n]];
        for (long c = 0; c < CLASSES; c++) sum += scores[c] = expf(scores[c] - best);
        loss += lead + logf(sum);
        for (long c = 0; c < CLASSES; c++) {
            const float grad = (scores[c] / sum - (c == labels[n])) / count;
            grad_biases[c] += grad;
            add_times(grad, weights + c * FEATURES, grad_features);
            add_times(grad, features, grad_weights + c * FEATURES);
        }
    }
    *total += loss;
    return count;
}
