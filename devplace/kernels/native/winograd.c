/* Winograd's convolution for 3x3 and 5x5 kernels, in tiles of 4x4 results. It takes a quarter of the products or fewer.

   Along each axis, a tile and the kernel are polynomials, multiplied at 0, at two or three pairs of opposite points,
   and at infinity. The transformed kernel is many times the size of the weights, so it is never stored whole. */
#include "products.h"
#include "sums.h"
#include "sweeps.h"

enum { TILE = 4, MOST_PAIRS = 3, MOST_POINTS = 8, MOST_TAPS = 5, TILE_RUN = 8, INPUT_RUN = 32 };
enum { CACHED_FLOATS = 128 << 10, FEWEST_TILES = 96, MOST_SHARED_TILES = 288 };

typedef struct {
  float powers[MOST_PAIRS][MOST_TAPS];  /* Of the positive point of each pair. */
  float all[MOST_PAIRS + 1];            /* The polynomial in x^2 that is 0 at every pair, lowest power first. */
  float others[MOST_PAIRS][MOST_PAIRS]; /* The one that is 0 at every other pair. */
  float scales[MOST_POINTS];            /* What Lagrange's interpolation divides by. */
} Points;

static void vanishing(float *coefficients, const double *points, int pairs, int skipped) {
  double product[MOST_PAIRS + 1] = {1};
  for (int q = 0; q < pairs; q++) {
    for (int i = pairs; i >= 0 && q != skipped; i--)
      product[i] = (i ? product[i - 1] : 0) - product[i] * points[q] * points[q];
  }
  for (int i = 0; i < pairs + (skipped < 0); i++) coefficients[i] = (float)product[i];
}

/* These points are exact in binary, and lose fewer digits than whole numbers do. */
static Points points_for(int pairs) {
  const double *at = pairs == 2 ? (const double[]){0.625, 1.5} : (const double[]){0.5, 1, 2};
  Points p = {0};
  vanishing(p.all, at, pairs, -1);
  p.scales[0] = 1 / p.all[0], p.scales[2 * pairs + 1] = 1;
  for (int q = 0; q < pairs; q++) {
    double divisor = 2 * at[q] * at[q];
    for (int other = 0; other < pairs; other++) divisor *= other == q ? 1 : at[q] * at[q] - at[other] * at[other];
    p.scales[2 * q + 1] = p.scales[2 * q + 2] = (float)(1 / divisor);
    for (int i = 0; i < MOST_TAPS; i++) p.powers[q][i] = i ? p.powers[q][i - 1] * (float)at[q] : 1;
    vanishing(p.others[q], at, pairs, q);
  }
  return p;
}

/* From a line of pixels to the points. */
INLINE void interpolate(const Points *p, const int pairs, const Vector *line, Vector *to, const int step) {
  Vector zero = line[2 * pairs], infinity = line[2 * pairs + 1];
  UNROLLED(int i = 0; i < pairs; i++) zero += p->all[i] * line[2 * i], infinity += p->all[i] * line[2 * i + 1];
  to[0] = zero, to[(2 * pairs + 1) * step] = infinity;
  UNROLLED(int q = 0; q < pairs; q++) {
    Vector even = line[2 * pairs], odd = line[2 * pairs - 1];
    UNROLLED(int i = 0; i < pairs - 1; i++)
      even += p->others[q][i] * line[2 * i + 2], odd += p->others[q][i] * line[2 * i + 1];
    to[(2 * q + 1) * step] = even + p->powers[q][1] * odd, to[(2 * q + 2) * step] = even - p->powers[q][1] * odd;
  }
}

/* The polynomial with these coefficients, at the points. */
INLINE void evaluate(const Points *p, const int pairs, const Vector *line, const int count, Vector *to,
                     const int step) {
  to[0] = line[0], to[(2 * pairs + 1) * step] = line[count - 1];
  UNROLLED(int q = 0; q < pairs; q++) {
    Vector parts[2] = {line[0], p->powers[q][1] * line[1]};
    UNROLLED(int i = 2; i < count; i++) parts[i % 2] += p->powers[q][i] * line[i];
    to[(2 * q + 1) * step] = parts[0] + parts[1], to[(2 * q + 2) * step] = parts[0] - parts[1];
  }
}

/* The transpose of `evaluate`. */
INLINE void collect(const Points *p, const int pairs, const Vector *line, const int count, Vector *to, const int step) {
  Vector sums[MOST_TAPS] = {line[0]};
  sums[count - 1] = line[2 * pairs + 1];
  UNROLLED(int q = 0; q < pairs; q++) {
    Vector parts[2] = {line[2 * q + 1] + line[2 * q + 2], line[2 * q + 1] - line[2 * q + 2]};
    UNROLLED(int i = 0; i < count; i++) sums[i] += i ? p->powers[q][i] * parts[i % 2] : parts[0];
  }
  UNROLLED(int i = 0; i < count; i++) to[i * step] = sums[i];
}

/* A chunk of tiles in the transformed domain: for each point a matrix of tiles by channels, stored as panels. */
typedef struct {
  float *data;
  Size channels, tiles, pitch;
} Transformed;

static Transformed transformed(Size channels, Size tiles) {
  return (Transformed){NULL, channels, tiles, odd_pitch(tiles * rounded_up(channels, LANES))};
}

INLINE float *place_of(const Transformed *t, Size tile, Size channel) {
  Size first = channel / PANEL * PANEL;
  return t->data + first * t->tiles + tile * panel_width(t->channels, first) + channel - first;
}

typedef struct {
  const Convolution *convolution;
  Points points;
  int pairs;
  Sweep grid; /* Its positions are the tiles. */
  Size first, count;
  Transformed sources, results;
  float *weights; /* As panels with all taps, or else their gradient as a plain matrix. */
  bool adds;      /* To that gradient. */
  float *memory;
  Size memory_size;
} Chunk;

/* Defines a task whose loops are unrolled for each size of kernel. */
#define TASK(name)                                                            \
  INLINE void name##_for(const Chunk *k, Size index, Size worker, int pairs); \
  static void name(const void *job, Size index, Size worker) {                \
    const Chunk chunk = *(const Chunk *)job;                                  \
    if (chunk.pairs == 2) name##_for(&chunk, index, worker, 2);               \
    else name##_for(&chunk, index, worker, 3);                                \
  }                                                                           \
  INLINE void name##_for(const Chunk *k, Size index, Size worker, const int pairs)

#define POINTS (2 * pairs + 2)
#define TAPS (2 * pairs - 1)
#define EACH_TILE(tile, at)                                         \
  Position at = position_at(&k->grid, k->first + index * TILE_RUN); \
  for (Size tile = index * TILE_RUN; tile < least((index + 1) * TILE_RUN, k->count); tile++, advance(&k->grid, &at))

TASK(transform_sources) {
  const Sweep s = k->convolution->sweep;
  const Pixels source = k->convolution->source;
  EACH_TILE(tile, at) {
    const Size top = s.y.first + at.y * TILE, left = s.x.first + at.x * TILE;
    EACH_VECTOR(channel, lanes, source.channels) {
      Vector half[MOST_POINTS][MOST_POINTS], line[MOST_POINTS], points[MOST_POINTS];
      for (int y = 0; y < POINTS; y++) {
        Size first = source_pixel(&s, at.image, top + y, left) * source.pitch + channel;
        Size width = is_inside(&s.y, top + y) ? s.x.size : 0;
        UNROLLED(int x = 0; x < POINTS; x++) {
          line[x] =
              (uint64_t)(left + x) < (uint64_t)width ? load(source.data + (first + x * source.pitch), lanes) : splat(0);
        }
        interpolate(&k->points, pairs, line, &half[0][y], MOST_POINTS);
      }
      float *to = place_of(&k->sources, tile, channel);
      for (int x = 0; x < POINTS; x++) {
        interpolate(&k->points, pairs, half[x], points, 1);
        UNROLLED(int y = 0; y < POINTS; y++) store(to + (y * POINTS + x) * k->sources.pitch, LANES, points[y]);
      }
    }
  }
}

/* One line of points, for one panel of outputs. */
TASK(multiply_points) {
  const Size inputs = k->sources.channels, y = index % POINTS, column = index / POINTS * PANEL;
  const Size width = panel_width(k->results.channels, column), tap_pitch = inputs * width;
  float *kernel = k->memory + worker * k->memory_size, factors[MOST_TAPS];
  for (int tap = 0; tap < TAPS; tap++) {
    bool is_end = y == 0 || y == POINTS - 1;
    float power =
        is_end ? tap == (y ? TAPS - 1 : 0) : k->points.powers[(y - 1) / 2][tap] * (y % 2 || tap % 2 == 0 ? 1 : -1);
    factors[tap] = power * k->points.scales[y];
  }
  for (Size first = 0; first < inputs; first += PANEL) {
    const Size depth = least(PANEL, inputs - first), pitch = odd_pitch(depth * width);
    const float *weights = k->weights + column * TAPS * TAPS * inputs + first * width;
    for (Size at = 0; at < depth * width; at += LANES) {
      Vector line[MOST_TAPS] = {0}, points[MOST_POINTS];
      UNROLLED(int i = 0; i < TAPS; i++)
        UNROLLED(int j = 0; j < TAPS; j++) {
          line[j] += factors[i] * load(weights + (i * TAPS + j) * tap_pitch + at, LANES);
        }
      evaluate(&k->points, pairs, line, TAPS, points, 1);
      UNROLLED(int x = 0; x < POINTS; x++) store(kernel + x * pitch + at, LANES, points[x] * k->points.scales[x]);
    }
    for (Size x = 0, point = y * POINTS; x < POINTS; x++, point++) {
      float *sums = place_of(&k->results, 0, column) + point * k->results.pitch;
      const float *sources = place_of(&k->sources, 0, first) + point * k->sources.pitch;
      Size source_width = panel_width(inputs, first);
      multiply(&(Product){k->count, width, depth, sources, source_width, 1, kernel + x * pitch, sums, width,
                          .start = first ? sums : NULL});
    }
  }
}

TASK(write_results) {
  const Convolution c = *k->convolution;
  EACH_TILE(tile, at)
    EACH_VECTOR(channel, lanes, c.result.channels) {
      Vector half[TILE][MOST_POINTS], line[MOST_POINTS], pixels[TILE];
      const float *from = place_of(&k->results, tile, channel);
      for (int x = 0; x < POINTS; x++) {
        UNROLLED(int y = 0; y < POINTS; y++) line[y] = load(from + (y * POINTS + x) * k->results.pitch, LANES);
        collect(&k->points, pairs, line, TILE, &half[0][x], MOST_POINTS);
      }
      const Vector bias = c.bias ? load(c.bias + channel, lanes) : splat(0);
      for (int y = 0; y < least(TILE, c.sweep.y.count - at.y * TILE); y++) {
        Size to = result_pixel(&c.sweep, (Position){at.image, at.y * TILE + y, at.x * TILE}) * c.result.pitch + channel;
        collect(&k->points, pairs, half[y], TILE, pixels, 1);
        UNROLLED(int x = 0; x < TILE; x++) {
          if (at.x * TILE + x >= c.sweep.x.count) break;
          if (c.addend) pixels[x] += load(c.addend + to + x * c.result.pitch, lanes);
          store(c.result.data + to + x * c.result.pitch, lanes, pixels[x] + bias);
        }
      }
    }
}

/* The transpose of `write_results`. */
TASK(transform_results) {
  const Convolution c = *k->convolution;
  EACH_TILE(tile, at)
    EACH_VECTOR(channel, lanes, c.result.channels) {
      Vector half[MOST_POINTS][TILE], line[TILE], points[MOST_POINTS];
      for (int y = 0; y < TILE; y++) {
        Size from =
            result_pixel(&c.sweep, (Position){at.image, at.y * TILE + y, at.x * TILE}) * c.result.pitch + channel;
        Size width = at.y * TILE + y < c.sweep.y.count ? c.sweep.x.count - at.x * TILE : 0;
        UNROLLED(int x = 0; x < TILE; x++)
          line[x] = x < width ? load(c.result.data + (from + x * c.result.pitch), lanes) : splat(0);
        evaluate(&k->points, pairs, line, TILE, &half[0][y], TILE);
      }
      float *to = place_of(&k->results, tile, channel);
      for (int x = 0; x < POINTS; x++) {
        evaluate(&k->points, pairs, half[x], TILE, points, 1);
        UNROLLED(int y = 0; y < POINTS; y++) store(to + (y * POINTS + x) * k->results.pitch, LANES, points[y]);
      }
    }
}

/* The gradient of one run of inputs, for one panel of outputs. */
TASK(collect_weights) {
  const Size inputs = k->sources.channels, outputs = k->results.channels, runs = pieces(inputs, INPUT_RUN);
  const Size first = index % runs * INPUT_RUN, rows = least(INPUT_RUN, inputs - first), column = index / runs * PANEL;
  const Size width = panel_width(outputs, column), pitch = odd_pitch(rows * width);
  float *sums = k->memory + worker * k->memory_size;
  for (Size point = 0; point < POINTS * POINTS; point++) {
    const float *sources = place_of(&k->sources, 0, first) + point * k->sources.pitch;
    const float *results = place_of(&k->results, 0, column) + point * k->results.pitch;
    Size source_width = panel_width(inputs, first / PANEL * PANEL);
    multiply(&(Product){rows, width, k->count, sources, 1, source_width, results, sums + point * pitch, width});
  }
  for (Size row = 0; row < rows; row++)
    EACH_VECTOR(at, lanes, least(PANEL, outputs - column)) {
      Vector half[MOST_TAPS][MOST_POINTS], line[MOST_POINTS], taps[MOST_TAPS];
      for (int x = 0; x < POINTS; x++) {
        UNROLLED(int y = 0; y < POINTS; y++) {
          line[y] = load(sums + (y * POINTS + x) * pitch + row * width + at, LANES) *
                    (k->points.scales[y] * k->points.scales[x]);
        }
        collect(&k->points, pairs, line, TAPS, &half[0][x], MOST_POINTS);
      }
      for (int y = 0; y < TAPS; y++) {
        collect(&k->points, pairs, half[y], TAPS, taps, 1);
        UNROLLED(int x = 0; x < TAPS; x++) {
          float *to = k->weights + ((y * TAPS + x) * inputs + first + row) * outputs + column + at;
          store(to, lanes, k->adds ? load(to, lanes) + taps[x] : taps[x]);
        }
      }
    }
}

/* With few weights, each thread takes shards of the tiles by itself. With many, all threads share each chunk. */
typedef struct {
  Chunk chunk;
  void (*process)(const Chunk *, Team);
  Team outer, inner;
  Size shard, shard_memory, shard_weights;
} Plan;

static void process_shard(const void *job, Size index, Size worker) {
  const Plan *plan = job;
  Chunk k = plan->chunk;
  const Size points = (2 * k.pairs + 2) * (2 * k.pairs + 2), end = least((index + 1) * plan->shard, positions(&k.grid));
  k.sources.data = k.memory + worker * plan->shard_memory;
  k.results.data = k.sources.data + points * k.sources.pitch;
  k.memory = k.results.data + points * k.results.pitch;
  k.weights += index * plan->shard_weights;
  for (k.first = index * plan->shard; k.first < end; k.first += k.count, k.adds = true) {
    k.count = least(k.sources.tiles, end - k.first);
    parallel(plan->inner, pieces(k.count, TILE_RUN), transform_sources, &k);
    plan->process(&k, plan->inner);
  }
}

static void forward(const Chunk *k, Team team) {
  parallel(team, (2 * k->pairs + 2) * pieces(k->results.channels, PANEL), multiply_points, k);
  parallel(team, pieces(k->count, TILE_RUN), write_results, k);
}

static void backward(const Chunk *k, Team team) {
  parallel(team, pieces(k->count, TILE_RUN), transform_results, k);
  parallel(team, pieces(k->sources.channels, INPUT_RUN) * pieces(k->results.channels, PANEL), collect_weights, k);
}

static Sweep grid_of(const Sweep *s) {
  return (Sweep){s->batch, {.count = pieces(s->y.count, TILE)}, {.count = pieces(s->x.count, TILE)}};
}

static Plan plan_for(Call *call, const Convolution *c, bool is_forward) {
  const Size inputs = c->source.channels, outputs = c->result.channels, line = c->sweep.y.taps + TILE - 1;
  Chunk k = {c, points_for(line / 2 - 1), line / 2 - 1, grid_of(&c->sweep)};
  const Size tiles = positions(&k.grid), points = line * line;
  const Team team = team_for(call, tiles * points * inputs * pieces(outputs, LANES)), alone = {call, 1};
  Size chunk = most(CACHED_FLOATS / points / (inputs + outputs), least(inputs + outputs, FEWEST_TILES));
  const bool is_shared = inputs * outputs > 128 * 128 || tiles < chunk * team.threads;
  if (is_shared) chunk = most(chunk, MOST_SHARED_TILES);
  const Size shards = is_shared || team.threads == 1 ? 1 : least(4, tiles / chunk / team.threads) * team.threads;
  Plan plan = {
      .process = is_forward ? forward : backward, .outer = is_shared ? alone : team, .inner = is_shared ? team : alone};
  plan.shard = pieces(tiles, shards);
  chunk = rounded_up(pieces(plan.shard, pieces(plan.shard, chunk)), TILE_ROWS);
  k.sources = transformed(inputs, chunk), k.results = transformed(outputs, chunk);
  k.memory_size = is_forward ? line * odd_pitch(PANEL * PANEL) : points * odd_pitch(INPUT_RUN * PANEL);
  plan.shard_memory = points * (k.sources.pitch + k.results.pitch) + plan.inner.threads * k.memory_size;
  k.memory = scratch(call, plan.outer.threads * plan.shard_memory);
  plan.chunk = k;
  return plan;
}

static void pack_tap(const void *job, Size index, Size worker) {
  const Chunk *k = job;
  const Convolution *c = k->convolution;
  const Size line = c->sweep.x.taps, tap = index % (line * line), column = index / (line * line) * PANEL;
  const Size inputs = c->source.channels, outputs = c->result.channels;
  float *panel = k->weights + (column * line * line + tap * panel_width(outputs, column)) * inputs;
  const float *from = tap_weights(c, tap / line, tap % line) + column * c->weights.output;
  pack_panel(panel, from, inputs, c->weights.input, least(PANEL, outputs - column), c->weights.output);
}

void winograd(Call *call, const Convolution *c) {
  Plan plan = plan_for(call, c, true);
  const Size taps = c->sweep.y.taps * c->sweep.x.taps,
             size = taps * c->source.channels * rounded_up(c->result.channels, LANES);
  plan.chunk.weights = scratch(call, size);
  parallel(team_for(call, size / LANES), taps * pieces(c->result.channels, PANEL), pack_tap, &plan.chunk);
  parallel(plan.outer, pieces(positions(&plan.chunk.grid), plan.shard), process_shard, &plan);
}

void winograd_weights(Call *call, const Convolution *c) {
  Plan plan = plan_for(call, c, false);
  const Size size = c->sweep.y.taps * c->sweep.x.taps * c->source.channels * c->result.channels;
  const Size shards = pieces(positions(&plan.chunk.grid), plan.shard);
  plan.chunk.weights = shards > 1 ? scratch(call, shards * size) : c->weights.data;
  plan.shard_weights = size;
  parallel(plan.outer, shards, process_shard, &plan);
  if (shards > 1) add_partial_sums(call, c->weights.data, plan.chunk.weights, shards, size, size);
}

static bool is_dense(const Axis *a) { return a->stride == 1 && a->step == 1 && a->place_step == 1; }

/* Costs are in multiplications of vectors, with the transforms weighed as measured. They do not depend on the
   instruction set, so neither does the choice. */
bool suits_winograd(const Convolution *c) {
  const Sweep *s = &c->sweep, grid = grid_of(s);
  const Size taps = s->y.taps, points = (taps + TILE - 1) * (taps + TILE - 1), tiles = positions(&grid);
  if (!is_dense(&s->y) || !is_dense(&s->x) || s->x.taps != taps || (taps != 3 && taps != 5)) return false;
  if (c->source.pitch != c->source.channels) return false;
  const Size inputs = pieces(c->source.channels, 16), outputs = pieces(c->result.channels, 16);
  const Size products = c->source.channels * outputs;
  return points * ((tiles + 12) * products + 10 * tiles * (inputs + outputs)) < positions(s) * taps * taps * products;
}
