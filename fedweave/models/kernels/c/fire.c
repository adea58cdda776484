// A row of SqueezeNet's Fire modules, each with or without a pooling after it, and its gradients.
// The two expansions are written side by side.

#include "pooling.c"
#include "fusing.h"

#define GROUP 4  // images whose squeezed maps and their gradients fit the first cache

// A convolution's products, by what they compute.
typedef struct {
    Product inputs, kernels, outputs;
} Conv;

typedef struct {
    int64_t pixels, inner, half;  // the last two are the filters of the squeeze and an expansion
    int64_t kept;                 // floats in `Kept`
    Shape pool;                   // all zero if there is none
    Conv squeeze, narrow, wide;   // the last adds its `inputs` to those of `narrow`
} Plan;

// A module's parameters, or their gradients.
typedef struct {
    float *squeeze, *squeeze_bias, *narrow, *narrow_bias, *wide, *wide_bias;
} Parameters;

// What a module leaves for the next one and for its gradient.
typedef struct {
    long pixels;  // of the outputs
    float *inner, *outputs;
    int32_t *argmax;
} Kept;

static Kept kept_at(const Plan *plan, float *start) {
    const Shape pool = plan->pool;
    const long pixels = pool.count ? pool.count * pool.rows * pool.columns : plan->pixels;
    float *const outputs = start + plan->pixels * plan->inner;
    return (Kept){pixels, start, outputs, (int32_t *)(outputs + pixels * 2 * plan->half)};
}

static int fire(const Plan *plan, const Parameters *in, const float *maps, Kept kept) {
    const long half = plan->half, pools = plan->pool.count;
    float *const expanded = pools ? scratch(plan->pixels * 2 * half) : kept.outputs, bias[2 * half];
    if (!expanded) return 1;
    int fails = run(plan->squeeze.outputs, maps, in->squeeze, kept.inner);
    activate(plan->pixels, plan->inner, in->squeeze_bias, kept.inner);
    fails |= run(plan->wide.outputs, kept.inner, in->wide, expanded + half);
    fails |= run(plan->narrow.outputs, kept.inner, in->narrow, expanded);
    if (pools) {  // which commutes with the bias and the ReLU
        forward(&plan->pool, expanded, kept.outputs, kept.argmax);
        free(expanded);
    }
    memcpy(bias, in->narrow_bias, half * sizeof(float));
    memcpy(bias + half, in->wide_bias, half * sizeof(float));
    activate(kept.pixels, 2 * half, bias, kept.outputs);
    return fails;
}

int run_all(long count, const Plan *plans, const Parameters *in, const float *maps, float *store,
            float *outputs) {
    Kept kept = {0};
    for (long at = 0; at < count; store += plans[at++].kept, maps = kept.outputs)
        if (fire(plans + at, in + at, maps, kept = kept_at(plans + at, store))) return 1;
    memcpy(outputs, kept.outputs, kept.pixels * 2 * plans[count - 1].half * sizeof(float));
    return 0;
}

// One vector of the squeezed maps of a few images, with a margin of zeros, and its gradient.
typedef struct {
    Wide *values, *grads;
    const long *places;            // of each position in a map
    long images, line, area;       // the last two include the margin
    long windows, outputs, inner;  // an image's pooled pixels, their channels, and the squeeze's
} Group;

// Takes one filter's pooled gradients back to its kernel and to the patch of each maximum.
INLINE void scatter(Group group, const float *grads, const int32_t *argmax, const float *kernel,
                    float *grad_kernel, const int side) {
    Wide taps[9], sums[9];
    UNROLLED for (int i = 0; i < side * side; i++)
        taps[i] = WIDE(kernel + i * group.inner), sums[i] = WIDE(grad_kernel + i * group.inner);
    for (long window = 0; window < group.windows; window++)
        for (long image = 0; image < group.images; image++) {
            const long at = (image * group.windows + window) * group.outputs;
            const long corner =
                image * group.area + group.places[argmax[at]] - side / 2 * (group.line + 1);
            const float grad = grads[at];
            UNROLLED for (int i = 0; i < side * side; i++) {
                const long place = corner + i / side * group.line + i % side;
                sums[i] += grad * group.values[place];
                group.grads[place] += grad * taps[i];
            }
        }
    UNROLLED for (int i = 0; i < side * side; i++) WIDE(grad_kernel + i * group.inner) = sums[i];
}

// Does the work of the expansions' products for the maxima alone, which are a fifth of the outputs.
static void through_maxima(const Plan *plan, const Parameters *in, Kept kept, const float *grads,
                           const Parameters *of, float *of_inner) {
    const Shape pool = plan->pool;
    const int32_t *const argmax = kept.argmax;
    const long pixels = pool.height * pool.width, depth = plan->inner, half = plan->half;
    const long line = pool.width + 2, area = (pool.height + 2) * line;  // 10 × 10 at most
    long places[pixels];
    for (long at = 0; at < pixels; at++)
        places[at] = (at / pool.width + 1) * line + at % pool.width + 1;
    Wide values[GROUP * area] __attribute__((aligned(64)));
    Wide sums[GROUP * area] __attribute__((aligned(64)));
    memset(values, 0, sizeof values);
    memset(of->narrow, 0, half * depth * sizeof(float));
    memset(of->wide, 0, half * 9 * depth * sizeof(float));
    Group group = {values, sums, places, 0, line, area, pool.rows * pool.columns, 2 * half, depth};
#define FOR_EACH_PIXEL                                 \
    for (long image = 0; image < group.images; image++) \
        for (long at = 0; at < pixels; at++)
#define PACKED(maps) WIDE(maps + ((first + image) * pixels + at) * depth + k)
    for (long first = 0; first < pool.count; first += GROUP)
        for (long k = 0; k < depth; k += WIDE_LANES) {
            group.images = MIN(GROUP, pool.count - first);
            FOR_EACH_PIXEL values[image * area + places[at]] = PACKED(kept.inner);
            memset(sums, 0, sizeof sums);
            for (long f = 0, at = first * group.windows * 2 * half; f < half; f++, at++) {
                scatter(group, grads + at, argmax + at, in->narrow + f * depth + k,
                        of->narrow + f * depth + k, 1);
                scatter(group, grads + at + half, argmax + at + half, in->wide + f * 9 * depth + k,
                        of->wide + f * 9 * depth + k, 3);
            }
            FOR_EACH_PIXEL PACKED(of_inner) = sums[image * area + places[at]];
        }
}

// It overwrites `flow` and `of_inner`. `grads` may be `flow`, and `of_maps` that or null.
static int differentiate(const Plan *plan, const Parameters *in, const float *maps, Kept kept,
                         const float *grads, float *flow, float *of_inner, const Parameters *of,
                         float *of_maps) {
    const long half = plan->half;
    float of_bias[2 * half];
    memset(of_bias, 0, sizeof of_bias);
    deactivate(kept.pixels, 2 * half, kept.outputs, grads, flow, of_bias);
    memcpy(of->narrow_bias, of_bias, half * sizeof(float));
    memcpy(of->wide_bias, of_bias + half, half * sizeof(float));
    int fails = 0;
    if (plan->pool.count) {
        through_maxima(plan, in, kept, flow, of, of_inner);
    } else {
        fails |= run(plan->narrow.inputs, flow, in->narrow, of_inner);
        fails |= run(plan->narrow.kernels, flow, kept.inner, of->narrow);
        fails |= run(plan->wide.inputs, flow + half, in->wide, of_inner);
        fails |= run(plan->wide.kernels, flow + half, kept.inner, of->wide);
    }
    memset(of->squeeze_bias, 0, plan->inner * sizeof(float));
    deactivate(plan->pixels, plan->inner, kept.inner, of_inner, of_inner, of->squeeze_bias);
    fails |= run(plan->squeeze.kernels, of_inner, maps, of->squeeze);
    if (of_maps) fails |= run(plan->squeeze.inputs, of_inner, in->squeeze, of_maps);
    return fails;
}

int differentiate_all(long count, const Plan *plans, const Parameters *in, const float *maps,
                      float *store, const float *grads, const Parameters *of, float *of_maps) {
    Kept kept[count];
    long outputs = 0, inner = 0;  // the most floats in any module
    for (long at = 0; at < count; store += plans[at++].kept) {
        kept[at] = kept_at(plans + at, store);
        outputs = MAX(outputs, kept[at].pixels * 2 * plans[at].half);
        inner = MAX(inner, plans[at].pixels * plans[at].inner);
    }
    float *const flow = scratch(outputs + inner);
    int fails = !flow;
    for (long at = count; at-- && !fails; grads = flow)
        fails = differentiate(plans + at, in + at, at ? kept[at - 1].outputs : maps, kept[at],
                              grads, flow, flow + outputs, of + at, at ? flow : of_maps);
    free(flow);
    return fails;
}
