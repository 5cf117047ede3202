// Vector arithmetic in an order that is written out, so that the compiler has no say in how a result is rounded.

#include <stdint.h>
#include <string.h>

// TILE_ROWS is as many rows as leave all the sums of a tile in registers.
#if defined(__AVX512F__)
#include <immintrin.h>
enum { LANES = 16, TILE_ROWS = 6 };
#define multiply_add _mm512_fmadd_ps
#define zip_low _mm512_unpacklo_ps
#define zip_high _mm512_unpackhi_ps
#elif defined(__AVX2__) && defined(__FMA__)
#include <immintrin.h>
enum { LANES = 8, TILE_ROWS = 3 };
#define multiply_add _mm256_fmadd_ps
#define zip_low _mm256_unpacklo_ps
#define zip_high _mm256_unpackhi_ps
#else
#error "The kernel needs a CPU with AVX2 or AVX-512."
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")
#define MIN(a, b) ((a) < (b) ? (a) : (b))

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
typedef float Four __attribute__((vector_size(16)));

INLINE Vector load(const float *from) {
    Vector vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

// Without this, gcc loads a vector again for each use, which halves the speed of a product.
INLINE Vector in_register(Vector vector) {
    __asm__("" : "+v"(vector));
    return vector;
}

INLINE void store(float *to, Vector vector) { memcpy(to, &vector, sizeof vector); }

INLINE Vector splat(float value) { return value - (Vector){0}; }

INLINE Vector larger(Vector a, Vector b) {
    Integers first = a > b;
    return (Vector)((first & (Integers)a) | (~first & (Integers)b));
}

// The sum of the lanes of each of four vectors.
INLINE Four sum_each(const Vector four[4]) {
    Vector even = zip_low(four[0], four[2]) + zip_high(four[0], four[2]);
    Vector odd = zip_low(four[1], four[3]) + zip_high(four[1], four[3]);
    union { Vector whole; Four parts[LANES / 4]; } sums = {zip_low(even, odd) + zip_high(even, odd)};
    Four total = sums.parts[0];
    UNROLLED for (int part = 1; part < LANES / 4; part++) total += sums.parts[part];
    return total;
}

INLINE float sum(Vector vector) { return sum_each((Vector[4]){vector})[0]; }

// e^x as 2^n e^r, with a Taylor series for the small r. x is held within 87 of 0, where the result is a normal float.
INLINE Vector exponential(Vector x) {
    x = -larger(splat(-87), -larger(splat(-87), x));
    Vector rounder = splat(0x1.8p23f), shifted = multiply_add(x, splat(1.44269504f), rounder), n = shifted - rounder;
    Vector r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
    const float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    Vector series = splat(1.f / 5040);
    UNROLLED for (int term = 0; term < 7; term++) series = multiply_add(series, r, splat(terms[term]));
    return series * (Vector)(((Integers)shifted - (Integers)rounder + 127) << 23);
}
