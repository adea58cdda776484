// BatchNorm in training, with the shortcut and the ReLU after it, and its gradients.

#include "vectors.h"
#include "fusing.h"

#define BLOCK 16  // pixels that are summed apart from the total, which loses less to rounding

#define FOR_EACH_BLOCK                                 \
    for (long first = 0; first < pixels; first += BLOCK) \
        for (long c = 0; c < channels; c += WIDE_LANES)
#define IN_BLOCK \
    for (long at = first * channels + c; at < MIN(first + BLOCK, pixels) * channels; at += channels)
#define FOR_EACH_VECTOR                                \
    for (long at = 0; at < pixels * channels;) \
        for (long c = 0; c < channels; c += WIDE_LANES, at += WIDE_LANES)

typedef struct {
    float momentum, epsilon;
} Settings;

// `statistics` gets the means, and then the inverse deviations. `shortcut` may be null.
int forward(long pixels, long channels, long has_relu, const Settings *settings, const float *maps,
            const float *weight, const float *bias, const float *shortcut, float *running_mean,
            float *running_variance, int64_t *batches, float *statistics, float *outputs) {
    float *const mean = statistics, *const spread = statistics + channels;
    memset(statistics, 0, 2 * channels * sizeof(float));
    FOR_EACH_BLOCK {
        Wide sum = {0};
        IN_BLOCK sum += WIDE(maps + at);
        WIDE(mean + c) += sum;
    }
    for (long c = 0; c < channels; c++) mean[c] /= pixels;
    FOR_EACH_BLOCK {
        Wide sum = {0};
        IN_BLOCK sum += (WIDE(maps + at) - WIDE(mean + c)) * (WIDE(maps + at) - WIDE(mean + c));
        WIDE(spread + c) += sum;
    }
    const float taken = settings->momentum, kept = 1 - taken;
    for (long c = 0; c < channels; c++) {
        running_mean[c] = kept * running_mean[c] + taken * mean[c];
        running_variance[c] = kept * running_variance[c] + taken * spread[c] / (pixels - 1);
        // The root of an absolute value needs no library to set `errno`.
        spread[c] = 1 / __builtin_sqrtf(__builtin_fabsf(spread[c] / pixels + settings->epsilon));
    }
    ++*batches;
    FOR_EACH_VECTOR {
        Wide value = (WIDE(maps + at) - WIDE(mean + c)) * WIDE(spread + c);
        value = value * WIDE(weight + c) + WIDE(bias + c);
        if (shortcut) value += WIDE(shortcut + at);
        WIDE(outputs + at) = has_relu ? gated(value, value) : value;
    }
    return 0;
}

// `outputs` is null without a ReLU, and `grad_shortcut` may be null.
int backward(long pixels, long channels, const float *maps, const float *weight,
             const float *statistics, const float *outputs, const float *grads, float *grad_maps,
             float *grad_weight, float *grad_bias, float *grad_shortcut) {
    const float *const mean = statistics, *const spread = statistics + channels;
    float *const passed = grad_shortcut ? grad_shortcut : outputs ? grad_maps : NULL;
    memset(grad_weight, 0, channels * sizeof(float));
    memset(grad_bias, 0, channels * sizeof(float));
    FOR_EACH_BLOCK {
        Wide sum = {0}, product = {0};
        IN_BLOCK {
            Wide grad = WIDE(grads + at);
            if (outputs) grad = gated(grad, WIDE(outputs + at));
            if (passed) WIDE(passed + at) = grad;
            sum += grad;
            product += grad * (WIDE(maps + at) - WIDE(mean + c));
        }
        WIDE(grad_bias + c) += sum;
        WIDE(grad_weight + c) += product * WIDE(spread + c);
    }
    const float share = 1.0f / pixels;
    if (passed) grads = passed;
    FOR_EACH_VECTOR {
        const Wide normalized = (WIDE(maps + at) - WIDE(mean + c)) * WIDE(spread + c);
        const Wide explained = WIDE(grad_bias + c) + normalized * WIDE(grad_weight + c);
        WIDE(grad_maps + at) =
            (WIDE(grads + at) - explained * share) * (WIDE(weight + c) * WIDE(spread + c));
    }
    return 0;
}
