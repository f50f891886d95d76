/* A convolution as the product of its patches (im2col) and its weights. Both are gathered a cached block at a time. */
#include "products.h"
#include "sums.h"
#include "sweeps.h"

enum { DEPTH = 384, ROW_BLOCK = 48, MOST_ROWS = 1536, MOST_COLUMNS = 192, TASKS_FOR_A_THREAD = 4 };
enum { WEIGHT_ROWS = 192, WEIGHT_DEPTH = 256, WEIGHT_COLUMNS = 1024, SHORTEST_SHARD = 768 };
/* Rows that are a multiple of this apart crowd into a few sets of the cache, so they are copied first. */
enum { CROWDING_PITCH = 512 };
enum { STRIPS_THAT_REPAY_PACKING = 8 };

static Size patch_size(const Convolution *c) { return c->sweep.y.taps * c->sweep.x.taps * c->source.channels; }

static Size work_of(const Convolution *c) {
  return positions(&c->sweep) * (patch_size(c) + 1) * pieces(c->result.channels, LANES);
}

static bool reads_in_place(const Axis *a) { return a->taps == 1 && a->stride == 1 && !a->first && a->count == a->size; }
static bool is_pointwise(const Sweep *s) { return reads_in_place(&s->y) && reads_in_place(&s->x); }

/* As even as they can be in multiples of `unit`, and no larger than `limit`. */
static Size piece_size(Size count, Size limit, Size unit) {
  return rounded_up(pieces(most(count, 1), pieces(most(count, 1), limit)), unit);
}

/* Where there is room on both sides, whole vectors are copied. The runs after these overwrite the excess. */
INLINE void copy_runs(float *to, Size pitch, const float *from, Size step, Size count, Size length, bool has_room) {
  if (has_room && length <= LANES) {
    for (Size i = 0; i < count; i++) store(to + i * pitch, LANES, load(from + i * step, LANES));
    return;
  }
  if (has_room) length = rounded_up(length, LANES);
  for (Size i = 0; i < count; i++) copy_floats(to + i * pitch, from + i * step, length);
}

/* Columns [first, first + columns) of the patches of so many positions. */
static void gather_patches(const Convolution *c, float *to, Size pitch, Size row, Size rows, Size first, Size columns) {
  const Sweep s = c->sweep;
  const Pixels source = c->source;
  const Position origin = position_at(&s, row);
  /* Where the taps of a line lie side by side, they are copied as one run. */
  const Size run_taps = s.x.step == 1 && source.channels == source.pitch ? s.x.taps : 1;
  const Size run = run_taps * source.channels, step = s.x.stride * source.pitch;
  const Size source_end = (source_pixel(&s, s.batch, 0, 0) - 1) * source.pitch + source.channels;
  for (Size column = first, length; column < first + columns; column += length) {
    const Size skipped = column % run, tap = column / run * run_taps, tap_y = tap / s.x.taps, tap_x = tap % s.x.taps;
    length = least(run - skipped, first + columns - column);
    const Size reach = rounded_up(length, LANES), room = s.x.size - run_taps - coordinate(&s.x, 0, tap_x);
    const Size end_inside = least(room < 0 ? 0 : room / s.x.stride + 1, s.x.count);
    Position at = origin;
    for (Size i = 0, count; i < rows; i += count, at.x += count - 1, advance(&s, &at)) {
      const Size y = coordinate(&s.y, at.y, tap_y), x = coordinate(&s.x, at.x, tap_x);
      const Size offset = source_pixel(&s, at.image, y, x) * source.pitch + skipped;
      float *patch = to + i * pitch + column - first;
      if (is_inside(&s.y, y) && x >= 0 && at.x < end_inside) {
        count = least(end_inside - at.x, rows - i);
        const bool has_room = column - first + reach <= pitch && offset + (count - 1) * step + reach <= source_end;
        copy_runs(patch, pitch, source.data + offset, step, count, length, has_room);
        continue;
      }
      const Size low = most(0, -x * source.channels - skipped);
      const Size high = least(length, (s.x.size - x) * source.channels - skipped);
      count = 1;
      clear_floats(patch, length);
      if (is_inside(&s.y, y) && low < high) copy_floats(patch + low, source.data + (offset + low), high - low);
    }
  }
}

/* Rows [first, first + depth) of the weights as a matrix, for one panel of its columns. */
static void pack_weights(const Convolution *c, float *panel, Size first, Size depth, Size column, Size columns) {
  const Size inputs = c->source.channels, taps = c->sweep.x.taps;
  for (Size row = first, rows; row < first + depth; row += rows) {
    Size tap = row / inputs, input = row % inputs;
    const float *from = tap_weights(c, tap / taps, tap % taps) + input * c->weights.input + column * c->weights.output;
    rows = least(inputs - input, first + depth - row);
    pack_panel(panel + (row - first) * rounded_up(columns, LANES), from, rows, c->weights.input, columns,
               c->weights.output);
  }
}

/* Each task has a block of the result, and goes over one shard of the depth. */
typedef struct {
  const Convolution *convolution;
  Size rows, columns, depth; /* Of a task's block, and of one product. */
  Size row_blocks, column_blocks, shard;
  float *memory, *parts;
  Size memory_size, left_pitch;
} Blocks;

static void result_block(const void *job, Size index, Size worker) {
  const Blocks *b = job;
  const Convolution *c = b->convolution;
  const Sweep *s = &c->sweep;
  const Size top = index / b->column_blocks * b->rows, bottom = least(top + b->rows, positions(s));
  const Size left = index % b->column_blocks * b->columns, right = least(left + b->columns, c->result.channels);
  float *panels = b->memory + worker * b->memory_size, *patches = panels + b->depth * b->columns;
  Size places[ROW_BLOCK], first = 0;
  do { /* Even with no taps, the result must be written. */
    Product p = {.depth = least(b->depth, patch_size(c) - first), .a_step = 1, .places = places};
    Upcoming next;
    p.upcoming = &next, p.upcoming_count = 1;
    p.streams = p.depth == patch_size(c) && streams_result(c);
    for (Size column = left; column < right; column += STRIP) {
      pack_weights(c, panels + (column - left) * b->depth, first, p.depth, column, least(STRIP, right - column));
    }
    for (Size row = top; row < bottom; row += ROW_BLOCK) {
      p.rows = least(ROW_BLOCK, bottom - row);
      if (is_pointwise(s)) p.a = c->source.data + row * c->source.pitch + first, p.a_row = c->source.pitch;
      else gather_patches(c, patches, p.a_row = b->left_pitch, row, p.rows, first, p.depth), p.a = patches;
      const Size later = is_pointwise(s) ? least(ROW_BLOCK, bottom - row - p.rows) : 0;
      next = upcoming(later ? p.a + p.rows * p.a_row : NULL, later, p.a_row, p.depth, tiles_of(p.rows, right - left));
      Position at = position_at(s, row);
      for (Size i = 0; i < p.rows; i++, advance(s, &at)) places[i] = result_pixel(s, at) * c->result.pitch;
      for (Size column = left; column < right; column += STRIP) {
        p.columns = least(STRIP, right - column), p.b = panels + (column - left) * b->depth;
        p.c = c->result.data + column;
        p.start = first ? p.c : c->addend ? c->addend + column : NULL;
        p.bias = c->bias && !first ? c->bias + column : NULL;
        multiply(&p);
      }
    }
  } while ((first += b->depth) < patch_size(c));
}

void direct(Call *call, const Convolution *c) {
  const Team team = team_for(call, work_of(c));
  const Size rows = positions(&c->sweep), columns = c->result.channels;
  Blocks b = {c, piece_size(rows, MOST_ROWS, TILE_ROWS), piece_size(columns, MOST_COLUMNS, PANEL)};
  b.depth = piece_size(patch_size(c), DEPTH, 16);
  /* Fewer rows pack the weights more often, and fewer columns gather the patches more often. */
  while (team.threads > 1 && pieces(rows, b.rows) * pieces(columns, b.columns) < TASKS_FOR_A_THREAD * team.threads) {
    if (b.rows > 2 * b.columns) b.rows = piece_size(rows, pieces(b.rows, 2), TILE_ROWS);
    else if (b.columns > PANEL) b.columns = piece_size(columns, pieces(b.columns, 2), PANEL);
    else break;
  }
  b.column_blocks = pieces(columns, b.columns), b.left_pitch = odd_pitch(b.depth);
  b.memory_size = b.depth * b.columns + ROW_BLOCK * b.left_pitch;
  b.memory = scratch(call, team.threads * b.memory_size);
  parallel(team, pieces(rows, b.rows) * b.column_blocks, result_block, &b);
}

static void weights_block(const void *job, Size index, Size worker) {
  const Blocks *b = job;
  const Convolution *c = b->convolution;
  const Size blocks = b->row_blocks * b->column_blocks, shard = index / blocks, outputs = c->result.channels;
  const Size top = index % blocks / b->column_blocks * b->rows, left = index % b->column_blocks * b->columns;
  const Size right = least(left + b->columns, outputs), end = least((shard + 1) * b->shard, positions(&c->sweep));
  float *panel = b->memory + worker * b->memory_size, *patches = panel + b->depth * STRIP;
  float *sums = b->parts ? b->parts + shard * patch_size(c) * outputs : c->weights.data;
  Product p = {.rows = least(b->rows, patch_size(c) - top), .a_row = 1};
  Upcoming next[2];
  p.upcoming = next, p.upcoming_count = 2;
  const bool packs = right - left > STRIPS_THAT_REPAY_PACKING * STRIP;
  const bool reads_source = is_pointwise(&c->sweep) && (packs || c->source.pitch % CROWDING_PITCH);
  p.c_row = b->parts ? outputs : c->weights.input;
  for (Size first = shard * b->shard; first < end; first += b->depth) {
    p.depth = least(b->depth, end - first);
    if (reads_source) p.a = c->source.data + first * c->source.pitch + top, p.a_step = c->source.pitch;
    else gather_patches(c, patches, p.a_step = b->left_pitch, first, p.depth, top, p.rows), p.a = patches;
    if (packs) pack_tiles(&p, patches + b->depth * b->left_pitch);
    const Size later = least(b->depth, end - first - p.depth), tiles = tiles_of(p.rows, right - left);
    next[1] = (Upcoming){0};
    if (is_pointwise(&c->sweep) && later) {
      next[1] =
          upcoming(c->source.data + (first + p.depth) * c->source.pitch + top, later, c->source.pitch, p.rows, tiles);
    }
    for (Size column = left; column < right; column += STRIP) {
      p.columns = least(STRIP, right - column), p.c = sums + top * p.c_row + column;
      p.start = first > shard * b->shard ? p.c : NULL;
      const float *results = c->result.data + first * c->result.pitch;
      if (p.rows <= ROW_BLOCK && p.columns % LANES == 0) p.b = results + column, p.b_row = c->result.pitch;
      else pack_panel(panel, results + column, p.depth, c->result.pitch, p.columns, 1), p.b = panel, p.b_row = 0;
      const bool is_last = column + STRIP >= right;
      results += !is_last ? column + STRIP : later ? p.depth * c->result.pitch + left : 0;
      next[0] = upcoming(results, is_last ? later : p.depth, c->result.pitch,
                         least(STRIP, right - (is_last ? left : column + STRIP)), tiles_of(p.rows, p.columns));
      multiply(&p);
    }
  }
}

void direct_weights(Call *call, const Convolution *c) {
  const Team team = team_for(call, work_of(c));
  const Size rows = patch_size(c), columns = c->result.channels, depth = positions(&c->sweep);
  Blocks b = {c, piece_size(rows, WEIGHT_ROWS, TILE_ROWS), piece_size(columns, WEIGHT_COLUMNS, PANEL)};
  /* Each shard of the depth writes all the weights, which only a long one repays. */
  const Size tasks = TASKS_FOR_A_THREAD * team.threads, most_shards = pieces(depth, SHORTEST_SHARD);
  b.row_blocks = pieces(rows, b.rows);
  while (team.threads > 1 && b.columns > PANEL && b.row_blocks * pieces(columns, b.columns) * most_shards < tasks) {
    b.columns = piece_size(columns, pieces(b.columns, 2), PANEL);
  }
  b.column_blocks = pieces(columns, b.columns);
  b.depth = piece_size(depth, WEIGHT_DEPTH, 1), b.left_pitch = odd_pitch(b.rows);
  const Size blocks = b.row_blocks * b.column_blocks;
  const bool may_shard = team.threads > 1 && c->weights.input == columns;
  b.shard = rounded_up(pieces(depth, may_shard ? least(pieces(tasks, blocks), most_shards) : 1), b.depth);
  const Size shards = pieces(depth, b.shard);
  b.parts = shards > 1 ? scratch(call, shards * rows * columns) : NULL;
  b.memory_size = b.depth * (STRIP + b.left_pitch) + tiles_size(b.rows, b.depth);
  b.memory = scratch(call, team.threads * b.memory_size);
  parallel(team, blocks * shards, weights_block, &b);
  if (b.parts) add_partial_sums(call, c->weights.data, b.parts, shards, rows * columns, rows * columns);
}
