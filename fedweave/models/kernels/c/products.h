// What `multiply` takes, for the kernels that call it.

#include <stdint.h>

// Distances in floats: between an operand's matrices, their rows, and their columns.
typedef struct {
    int64_t matrix, row, column;
} Strides;

typedef struct {
    int64_t rows, depth, columns;  // the last is a multiple of 16
    Strides left, right, result;   // a factor may be transposed, and the result may not
} Shape;

// Adds the product of two matrices to one of the result's, which it overwrites if it `starts`.
typedef struct {
    int32_t left, right, result, starts;
} Term;

// The terms are in the order of their right-hand matrices.
typedef int Multiply(const Shape *shape, const Term *terms, long count, const float *left,
                     const float *right, float *result);
