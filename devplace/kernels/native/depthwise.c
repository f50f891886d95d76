/* A convolution in which each channel has a kernel of its own. It goes along a line by runs of positions. */
#include "sums.h"
#include "sweeps.h"

enum { RUN = 7 }; /* The images of most nets are a multiple of 7 wide. */
enum { SHORTEST_SHARD = 392 };

typedef struct {
  const Convolution *convolution;
  const float *zeros;
  const float **reads; /* For each worker, the pixels that a run reads: for each line of taps, `columns` of them. */
  float *parts;
  Size lines, shard, columns;
} Depthwise;

/* Tap t at position i of a run reads the entry t * by_tap + i * by_position. Where those are constants, the compiler
   sees which reads are the same. */
typedef struct {
  Size taps, by_tap, by_position;
} Pattern;

/* Each gets code of its own. The first two are the phases of the input's gradient for the last. */
static const Pattern USUAL[] = {{1, 1, 1}, {2, 1, 1}, {3, 1, 1}, {5, 1, 1}, {7, 1, 1}, {3, 1, 2}};

INLINE bool windows_touch(const Axis *x) { return x->step == 1 && x->stride <= x->taps; }

INLINE Pattern pattern_of(const Axis *x) {
  return windows_touch(x) ? (Pattern){x->taps, 1, x->stride} : (Pattern){x->taps, RUN, 1};
}

INLINE Size columns_of(Pattern p) { return (p.taps - 1) * p.by_tap + (RUN - 1) * p.by_position + 1; }

INLINE Size taps_of(const Convolution *c) { return c->sweep.y.taps * c->sweep.x.taps; }

static void find_reads(const Depthwise *d, const float **reads, Position at) {
  const Sweep s = d->convolution->sweep;
  const Pixels source = d->convolution->source;
  const Size columns = d->columns, left = coordinate(&s.x, at.x, 0);
  const float *zeros = d->zeros;
  for (Size tap_y = 0; tap_y < s.y.taps; tap_y++) {
    Size y = coordinate(&s.y, at.y, tap_y), width = is_inside(&s.y, y) ? s.x.size : 0;
    const float *line = source.data + source_pixel(&s, at.image, width ? y : 0, 0) * source.pitch;
    for (Size i = 0; i < columns; i++) {
      Size x = windows_touch(&s.x) ? left + i : coordinate(&s.x, at.x + i % RUN, i / RUN);
      *reads++ = (uint64_t)x < (uint64_t)width ? line + x * source.pitch : zeros;
    }
  }
}

#define READ(tap, position) load(reads[(tap) * p.by_tap + (position) * p.by_position] + channel, lanes)

/* With `sums`, it adds to the weights' gradient there. Without, it writes the result. */
INLINE void process_run(const Convolution *c, const float *const *reads, Position at, float *sums, Size channel,
                        Size lanes, const Pattern p) {
  const Size columns = columns_of(p), count = c->sweep.x.count - at.x;
  const Size first = result_pixel(&c->sweep, at) * c->result.pitch + channel;
  const Size step = c->sweep.x.place_step * c->result.pitch, weight_step = c->sweep.x.tap_step * c->weights.x;
  const bool streams = !sums && step % 256 && streams_result(c); /* Or the half-written lines would collide. */
  Vector results[RUN];
  UNROLLED(int i = 0; i < RUN; i++) {
    if (!streams) prefetch(c->result.data, first + (i + RUN) * step);
    if (sums) results[i] = i < count ? load(c->result.data + first + i * step, lanes) : splat(0);
    else results[i] = c->bias ? load(c->bias + channel, lanes) : splat(0);
  }
  for (Size y = 0; y < c->sweep.y.taps; y++, reads += columns) {
    if (y + c->sweep.y.stride >= c->sweep.y.taps) { /* No line before has read these. */
      for (Size i = 0; i < least(RUN * p.by_position, columns); i++) {
        prefetch(reads[i] + channel, RUN * c->sweep.x.stride * c->source.pitch);
      }
    }
    if (sums) {
      float *to = sums + y * p.taps * c->result.channels + channel;
      for (Size left = 0; left < p.taps; left += RUN) { /* Stores come last, or each would make the reads stale. */
        Vector products[RUN] = {0};
        UNROLLED(int x = 0; x < RUN; x++) {
          if (left + x >= p.taps) break;
          UNROLLED(int i = 0; i < RUN; i++) products[x] += results[i] * READ(left + x, i);
        }
        UNROLLED(int x = 0; x < RUN; x++) {
          if (left + x < p.taps) add_to(to + (left + x) * c->result.channels, lanes, products[x]);
        }
      }
      continue;
    }
    const float *weights = tap_weights(c, y, 0) + channel;
    for (Size left = 0; left < p.taps; left += RUN)
      UNROLLED(int x = 0; x < RUN; x++) {
        if (left + x >= p.taps) break;
        Vector weight = load(weights + (left + x) * weight_step, lanes);
        UNROLLED(int i = 0; i < RUN; i++) results[i] += weight * READ(left + x, i);
      }
  }
  UNROLLED(int i = 0; i < RUN; i++) {
    if (sums || i >= count) break;
    if (c->addend) results[i] += load(c->addend + first + i * step, lanes);
    store_or_stream(streams, c->result.data + first + i * step, lanes, results[i]);
  }
}

static void process_lines(const void *job, Size index, Size worker) {
  const Depthwise *d = job;
  const Convolution c = *d->convolution;
  const Pattern p = pattern_of(&c.sweep.x);
  const Size channels = c.result.channels;
  const float **reads = d->reads + worker * odd_pitch(c.sweep.y.taps * d->columns);
  float *sums = d->parts ? d->parts + index * taps_of(&c) * channels : NULL;
  if (sums) clear_floats(sums, taps_of(&c) * channels);
  for (Size line = index * d->shard; line < least((index + 1) * d->shard, d->lines); line++) {
    for (Position at = {line / c.sweep.y.count, line % c.sweep.y.count, 0}; at.x < c.sweep.x.count; at.x += RUN) {
      find_reads(d, reads, at);
      Size done = 0;
      UNROLLED(size_t i = 0; i < sizeof USUAL / sizeof *USUAL; i++) {
        if (p.taps != USUAL[i].taps || p.by_tap != 1 || p.by_position != USUAL[i].by_position) continue;
        for (; done + LANES <= channels; done += LANES) process_run(&c, reads, at, sums, done, LANES, USUAL[i]);
      }
      for (; done + LANES <= channels; done += LANES) process_run(&c, reads, at, sums, done, LANES, p);
      if (done < channels) process_run(&c, reads, at, sums, done, channels - done, p);
    }
  }
}

static void sweep_lines(Call *call, const Convolution *c, bool is_for_weights) {
  const Size channels = c->result.channels, size = taps_of(c) * channels;
  const Team team = team_for(call, positions(&c->sweep) * (size + channels) / LANES);
  const Pattern p = pattern_of(&c->sweep.x);
  float *zeros = scratch(call, channels);
  clear_floats(zeros, channels);
  Depthwise d = {c, zeros, .columns = columns_of(p)};
  d.reads = (const float **)scratch(call, team.threads * odd_pitch(c->sweep.y.taps * d.columns) * 2);
  d.lines = c->sweep.batch * c->sweep.y.count, d.shard = pieces(d.lines, 8 * team.threads);
  if (is_for_weights) { /* Each shard writes all the weights, which only a long one repays. */
    d.shard = most(d.shard, least(pieces(SHORTEST_SHARD, c->sweep.x.count), pieces(d.lines, team.threads)));
  }
  const Size shards = pieces(d.lines, d.shard);
  d.parts = is_for_weights ? scratch(call, shards * size) : NULL;
  parallel(team, shards, process_lines, &d);
  if (is_for_weights) add_partial_sums(call, c->weights.data, d.parts, shards, size, size);
}

void depthwise(Call *call, const Convolution *c) { sweep_lines(call, c, false); }
void depthwise_weights(Call *call, const Convolution *c) { sweep_lines(call, c, true); }
