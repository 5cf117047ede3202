// The forward pass of a Llama-shaped model with a LoRA adapter, in float32, on torch's own weights.
//
// Each number is summed by one thread, in an order that depends only on the model's shape and the token's position.
// So a token's result has the same bits whatever else is in the step, and with any number of threads.
// `library.py` mirrors the structs. The inputs and rank of every Linear are multiples of LANES.

#include <math.h>
#include <stdlib.h>

#include "vectors.h"

typedef struct {
    const float *weight, *bias, *a, *b;  // The weight is [outputs, inputs]. The adapter's scale is already in b.
    long inputs, outputs, rank;
} Linear;

typedef struct {
    Linear query, key, value, output, gate, up, down;
    const float *attention_norm, *mlp_norm, *query_norm, *key_norm;
} Block;

typedef struct {
    const Block *blocks;
    const float *final_norm;
    Linear unembed;
    long depth, head_size, padded_head, largest_rank, threads;
    float epsilon, attention_scale;
} Network;

typedef struct {
    float *states;  // [tokens, hidden]: embeddings going in, and the output layer's input coming out.
    float *cache;   // [depth, key heads, slots, key then value, padded head]
    const float *rotations;  // [positions, cosine then sine, head size]
    const long *positions, *starts, *paths;  // Token t's sequence is in the slots from paths[starts[t]] onwards.
    long tokens, slots;
} Step;

enum { SPAN = 64, CACHED_FLOATS = 1 << 17 };

// Adds the products of `rows` rows of x with four weight rows. Meanwhile it fetches the weights that are needed next,
// `pace` bytes apart, or the arithmetic and the wait for memory would take turns.
INLINE void accumulate(Vector sums[][4], int rows, const float *x, const float *weights[4], long width,
                       const char *next, long pace) {
    for (long at = 0; at < width; at += LANES) {
        Vector inputs[TILE_ROWS];
        UNROLLED for (int row = 0; row < rows; row++) inputs[row] = in_register(load(x + row * width + at));
        UNROLLED for (int column = 0; column < 4; column++, next += pace) {
            if (next) __builtin_prefetch(next);
            Vector weight = in_register(load(weights[column] + at));
            UNROLLED for (int row = 0; row < rows; row++)
                sums[row][column] = multiply_add(inputs[row], weight, sums[row][column]);
        }
    }
}

// Four outputs, from `first` on, of `rows` rows. The adapter's term continues the same sums.
INLINE void tile(const Linear *layer, long first, int rows, const float *x, const float *low_rank, float *y,
                 const char *next, long pace) {
    const float *weights[4], *b[4];
    UNROLLED for (int column = 0; column < 4; column++) {
        long output = MIN(first + column, layer->outputs - 1);
        weights[column] = layer->weight + output * layer->inputs, b[column] = layer->b + output * layer->rank;
    }
    Vector sums[TILE_ROWS][4];
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int column = 0; column < 4; column++) sums[row][column] = splat(0);
    if (!next) __builtin_unreachable();
    accumulate(sums, rows, x, weights, layer->inputs, next, pace);
    accumulate(sums, rows, low_rank, b, layer->rank, NULL, 0);
    long count = MIN(4, layer->outputs - first);
    Four bias = {0};
    if (layer->bias) memcpy(&bias, layer->bias + first, 4 * count);
    UNROLLED for (int row = 0; row < rows; row++) {
        Four outputs = sum_each(sums[row]) + bias;
        if (count == 4) memcpy(y + row * layer->outputs + first, &outputs, sizeof outputs);
        else for (int column = 0; column < count; column++) y[row * layer->outputs + first + column] = outputs[column];
    }
}

// Shares the outputs among the threads, and does not wait for the others.
static void multiply(const Linear *layer, long rows, const float *x, const float *low_rank, float *y) {
    long inputs = layer->inputs, batch = (CACHED_FLOATS / inputs / TILE_ROWS + 1) * TILE_ROWS;
    for (long start = 0; start < rows; start += batch) {
        long end = MIN(rows, start + batch), tiles = (end - start + TILE_ROWS - 1) / TILE_ROWS;
        long pace = (4 * LANES + tiles - 1) / tiles;
#pragma omp for schedule(static) nowait
        for (long first = 0; first < layer->outputs; first += 4) {
            const char *next = (const char *)(layer->weight + (first + 4) * inputs);
            for (long row = start; row < end; row += TILE_ROWS, next += pace * 4 * inputs / LANES) {
#define TILE(count) \
    if (count <= TILE_ROWS && MIN(end - row, TILE_ROWS) == count) \
        tile(layer, first, count, x + row * inputs, low_rank + row * layer->rank, y + row * layer->outputs, next, pace)
                TILE(1); TILE(2); TILE(3); TILE(4); TILE(5); TILE(6);
            }
        }
    }
}

// Applies `count` neighbouring layers to the same input.
static void project(const Network *network, const Linear *layers, int count, long rows, const float *x,
                    float *low_rank, float *const outputs[]) {
    long stride = rows * network->largest_rank;
    if (stride) {
        for (int index = 0; index < count; index++) {
            Linear a = {.weight = layers[index].a, .inputs = layers[index].inputs, .outputs = layers[index].rank};
            multiply(&a, rows, x, NULL, low_rank + index * stride);
        }
#pragma omp barrier
    }
    for (int index = 0; index < count; index++)
        multiply(layers + index, rows, x, low_rank + index * stride, outputs[index]);
#pragma omp barrier
}

// RMS normalization. x holds zeros from `width` up to the next multiple of LANES.
static void normalize(const float *x, const float *weight, long width, float epsilon, float *y) {
    Vector squares = splat(0);
    for (long at = 0; at < width; at += LANES) squares = multiply_add(load(x + at), load(x + at), squares);
    float factor = 1 / sqrtf(sum(squares) / width + epsilon);
    for (long at = 0; at < width; at++) y[at] = weight[at] * (x[at] * factor);
}

// Adds a sublayer's `change`, if there is one, to the states, and normalizes them for the next.
static void add_and_normalize(const Network *network, const Step *step, const float *change, const float *weight,
                              float *y) {
    long width = network->unembed.inputs;
#pragma omp for schedule(static)
    for (long token = 0; token < step->tokens; token++) {
        float *state = step->states + token * width;
        for (long at = 0; change && at < width; at++) state[at] += change[token * width + at];
        normalize(state, weight, width, network->epsilon, y + token * width);
    }
}

static void pad_head(const Network *network, const float *head, float *padded) {
    memcpy(padded, head, 4 * network->head_size);
    memset(padded + network->head_size, 0, 4 * (network->padded_head - network->head_size));
}

// A query's or key's head, normalized if the model does that, rotated to its position, and padded.
static void rotate(const Network *network, const Step *step, long token, const float *head, const float *norm,
                   float *y) {
    long size = network->head_size, half = size / 2;
    const float *cosine = step->rotations + step->positions[token] * 2 * size, *sine = cosine + size;
    pad_head(network, head, y);
    if (norm) normalize(y, norm, size, network->epsilon, y);
    for (long at = 0; at < half; at++) {
        float first = y[at], second = y[at + half];
        y[at] = first * cosine[at] - second * sine[at];
        y[at + half] = second * cosine[at] + first * sine[at];
    }
}

typedef struct { float peak, total; } Softmax;

// Takes up to SPAN more positions into one head's running softmax and its weighted sum of values.
static void attend_span(const Network *network, const float *query, const float *entries[], long count,
                        Softmax *softmax, float *mixed) {
    long width = network->padded_head;
    float weights[SPAN];
    for (long at = 0; at < count; at += 4) {
        Vector sums[1][4] = {0};
        accumulate(sums, 1, query, entries + at, width, NULL, 0);
        Four scores = sum_each(sums[0]) * network->attention_scale;
        memcpy(weights + at, &scores, sizeof scores);
    }
    for (long at = count; at < SPAN; at++) weights[at] = -INFINITY;
    Vector peaks = splat(softmax->peak), totals = splat(0);
    for (long at = 0; at < count; at += LANES) peaks = larger(peaks, load(weights + at));
    float peak = peaks[0];
    for (int lane = 1; lane < LANES; lane++) peak = peaks[lane] > peak ? peaks[lane] : peak;
    for (long at = 0; at < count; at += LANES) {
        Vector scores = load(weights + at) - peak;
        Vector weight = (Vector)((Integers)exponential(scores) & ~(scores < -60));  // Tiny products are slow.
        store(weights + at, weight), totals += weight;
    }
    float fade = peak == softmax->peak ? 1 : expf(softmax->peak - peak);
    *softmax = (Softmax){peak, softmax->total * fade + sum(totals)};
    for (long lane = 0; lane < width; lane += LANES) {
        Vector sums[4] = {load(mixed + lane) * fade};
        for (long at = 0; at < count; at += 4)
            UNROLLED for (int next = 0; next < 4; next++)
                sums[next] = multiply_add(splat(weights[at + next]), load(entries[at + next] + width + lane), sums[next]);
        store(mixed + lane, (sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
}

// Replaces the queries of the `group` heads that share one key head with their attention's outputs.
static void attend_group(const Network *network, const Block *block, const Step *step, long token, long group,
                         const float *cache, float *heads) {
    long size = network->head_size, width = network->padded_head, length = step->positions[token] + 1;
    const long *path = step->paths + step->starts[token];
    float queries[group][width], mixed[group][width];
    Softmax softmax[group];
    memset(mixed, 0, sizeof mixed);
    for (long head = 0; head < group; head++) {
        rotate(network, step, token, heads + head * size, block->query_norm, queries[head]);
        softmax[head] = (Softmax){-INFINITY, 0};
    }
    for (long start = 0; start < length; start += SPAN) {
        const float *entries[SPAN];
        long count = MIN(SPAN, length - start);
        for (long at = 0; at < SPAN; at++) entries[at] = cache + path[start + MIN(at, count - 1)] * 2 * width;
        for (long at = 0; at < count; at++)
            for (long line = 0; line < 2 * width; line += 16) __builtin_prefetch(entries[at] + line);
        for (long head = 0; head < group; head++)
            attend_span(network, queries[head], entries, count, softmax + head, mixed[head]);
    }
    for (long head = 0; head < group; head++)
        for (long at = 0; at < size; at++) heads[head * size + at] = mixed[head][at] / softmax[head].total;
}

// Caches the step's keys and values, and replaces its queries with the attention's outputs.
static void attend(const Network *network, long depth, const Step *step, float *queries, float *keys, float *values) {
    const Block *block = network->blocks + depth;
    long size = network->head_size, width = network->padded_head, per_head = step->slots * 2 * width;
    long key_heads = block->key.outputs / size, group = block->query.outputs / block->key.outputs;
    float *cache = step->cache + depth * key_heads * per_head;
#pragma omp for schedule(static)
    for (long index = 0; index < step->tokens * key_heads; index++) {
        long token = index / key_heads, slot = step->paths[step->starts[token] + step->positions[token]];
        float *entry = cache + index % key_heads * per_head + slot * 2 * width;
        rotate(network, step, token, keys + index * size, block->key_norm, entry);
        pad_head(network, values + index * size, entry + width);
    }
#pragma omp for schedule(dynamic) collapse(2)
    for (long head = 0; head < key_heads; head++)
        for (long token = 0; token < step->tokens; token++)
            attend_group(network, block, step, token, group, cache + head * per_head,
                         queries + (token * key_heads + head) * group * size);
}

static void gate(float *gates, const float *ups, long count) {
#pragma omp for schedule(static)
    for (long at = 0; at < count; at += LANES)
        store(gates + at, load(gates + at) / (1 + exponential(-load(gates + at))) * load(ups + at));
}

static float *allocate(long floats) { return aligned_alloc(64, (floats / 16 + 1) * 64); }

// Both entry points return whether there was memory enough.
int hidden_states(const Network *network, const Step *step) {
    const Block *blocks = network->blocks;
    long tokens = step->tokens, widest = blocks->up.outputs > blocks->query.outputs ? blocks->up.outputs : blocks->query.outputs;
    float *x = allocate(tokens * network->unembed.inputs), *low_rank = allocate(3 * tokens * network->largest_rank);
    float *wide[] = {allocate(tokens * widest), allocate(tokens * widest), allocate(tokens * blocks->value.outputs)};
    int allocated = x && low_rank && wide[0] && wide[1] && wide[2];
    if (allocated)
#pragma omp parallel num_threads(network->threads)
    {
        for (long depth = 0; depth < network->depth; depth++) {
            const Block *block = blocks + depth;
            add_and_normalize(network, step, depth ? x : NULL, block->attention_norm, x);
            project(network, &block->query, 3, tokens, x, low_rank, wide);
            attend(network, depth, step, wide[0], wide[1], wide[2]);
            project(network, &block->output, 1, tokens, wide[0], low_rank, &x);
            add_and_normalize(network, step, x, block->mlp_norm, x);
            project(network, &block->gate, 2, tokens, x, low_rank, wide);
            gate(wide[0], wide[1], tokens * block->up.outputs);
            project(network, &block->down, 1, tokens, wide[0], low_rank, &x);
        }
        add_and_normalize(network, step, x, network->final_norm, step->states);
    }
    free(x), free(low_rank), free(wide[0]), free(wide[1]), free(wide[2]);
    return allocated;
}

int logits(const Network *network, long rows, const float *states, float *output) {
    float *low_rank = allocate(rows * network->largest_rank);
    if (!low_rank) return 0;
#pragma omp parallel num_threads(network->threads)
    project(network, &network->unembed, 1, rows, states, low_rank, &output);
    free(low_rank);
    return 1;
}
