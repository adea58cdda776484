// SqueezeNet's Fire module and its gradients. The two expansions are written side by side.

#include "vectors.h"
#include "fusing.h"

// A convolution's products, by what they compute.
typedef struct {
    Product inputs, kernels, outputs;
} Conv;

typedef struct {
    int64_t pixels, inner, half;  // the last two are the filters of the squeeze and an expansion
    Conv squeeze, narrow, wide;   // of which the last adds its `inputs` to those of `narrow`
} Plan;

int forward(const Plan *plan, const float *maps, const float *squeeze, const float *squeeze_bias,
            const float *narrow, const float *narrow_bias, const float *wide,
            const float *wide_bias, float *inner, float *outputs) {
    const long half = plan->half;
    float bias[2 * half];
    memcpy(bias, narrow_bias, half * sizeof(float));
    memcpy(bias + half, wide_bias, half * sizeof(float));
    if (run(plan->squeeze.outputs, maps, squeeze, inner)) return 1;
    activate(plan->pixels, plan->inner, squeeze_bias, inner);
    if (run(plan->wide.outputs, inner, wide, outputs + half)) return 1;
    if (run(plan->narrow.outputs, inner, narrow, outputs)) return 1;
    activate(plan->pixels, 2 * half, bias, outputs);
    return 0;
}

// The gradient of the maps or of a kernel is skipped if its pointer is null.
int backward(const Plan *plan, const float *maps, const float *squeeze, const float *narrow,
             const float *wide, const float *inner, const float *outputs, const float *grads,
             float *grad_maps, float *grad_squeeze, float *grad_squeeze_bias, float *grad_narrow,
             float *grad_narrow_bias, float *grad_wide, float *grad_wide_bias) {
    const long pixels = plan->pixels, half = plan->half;
    float *const of_outputs = scratch(pixels * (2 * half + plan->inner)), of_bias[2 * half];
    if (!of_outputs) return 1;
    float *const of_wide = of_outputs + half, *const of_inner = of_outputs + pixels * 2 * half;
    memset(of_bias, 0, sizeof of_bias);
    deactivate(pixels, 2 * half, outputs, grads, of_outputs, of_bias);
    memcpy(grad_narrow_bias, of_bias, half * sizeof(float));
    memcpy(grad_wide_bias, of_bias + half, half * sizeof(float));
    int fails = run(plan->narrow.inputs, of_outputs, narrow, of_inner);
    if (grad_narrow) fails |= run(plan->narrow.kernels, of_outputs, inner, grad_narrow);
    fails |= run(plan->wide.inputs, of_wide, wide, of_inner);
    if (grad_wide) fails |= run(plan->wide.kernels, of_wide, inner, grad_wide);
    memset(grad_squeeze_bias, 0, plan->inner * sizeof(float));
    deactivate(pixels, plan->inner, inner, of_inner, of_inner, grad_squeeze_bias);
    if (grad_squeeze) fails |= run(plan->squeeze.kernels, of_inner, maps, grad_squeeze);
    if (grad_maps) fails |= run(plan->squeeze.inputs, of_inner, squeeze, grad_maps);
    free(of_outputs);
    return fails;
}
