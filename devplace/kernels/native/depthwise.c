/* A convolution in which each channel has a kernel of its own. */
#include "sums.h"
#include "sweeps.h"

enum { RUN = 8 };

typedef struct {
  const Convolution *convolution;
  const float *zeros;
  const float **reads; /* For each worker, a table of what each tap reads at each position of a run. */
  float *parts;
  Size lines, shard;
} Depthwise;

static Size taps_of(const Convolution *c) { return c->sweep.y.taps * c->sweep.x.taps; }

static void find_reads(const Depthwise *d, const float **reads, Position at) {
  const Sweep s = d->convolution->sweep;
  const Pixels source = d->convolution->source;
  for (Size tap_y = 0; tap_y < s.y.taps; tap_y++) {
    Size y = coordinate(&s.y, at.y, tap_y), width = is_inside(&s.y, y) ? s.x.size : 0;
    const float *line = source.data + source_pixel(&s, at.image, width ? y : 0, 0) * source.pitch;
    for (Size tap_x = 0; tap_x < s.x.taps; tap_x++) UNROLLED(int i = 0; i < RUN; i++) {
      Size x = coordinate(&s.x, at.x + i, tap_x);
      *reads++ = (uint64_t)x < (uint64_t)width ? line + x * source.pitch : d->zeros;
    }
  }
}

INLINE void convolve_run(const Convolution *c, const float *const *reads, Position at, Size channel, Size lanes) {
  Vector sums[RUN], bias = c->bias ? load(c->bias + channel, lanes) : splat(0);
  UNROLLED(int i = 0; i < RUN; i++) sums[i] = bias;
  for (Size y = 0; y < c->sweep.y.taps; y++) for (Size x = 0; x < c->sweep.x.taps; x++, reads += RUN) {
    Vector weight = load(tap_weights(c, y, x) + channel, lanes);
    UNROLLED(int i = 0; i < RUN; i++) sums[i] += weight * load(reads[i] + channel, lanes);
  }
  Size to = result_pixel(&c->sweep, at) * c->result.pitch + channel;
  UNROLLED(int i = 0; i < RUN; i++) {
    if (at.x + i >= c->sweep.x.count) break;
    store(c->result.data + to, lanes, c->addend ? sums[i] + load(c->addend + to, lanes) : sums[i]);
    to += c->sweep.x.place_step * c->result.pitch;
  }
}

INLINE void collect_run(const Convolution *c, const float *const *reads, Position at, Size channel, Size lanes, float *sums) {
  Vector results[RUN];
  const float *first = c->result.data + result_pixel(&c->sweep, at) * c->result.pitch + channel;
  UNROLLED(int i = 0; i < RUN; i++) results[i] = at.x + i < c->sweep.x.count ? load(first + i * c->result.pitch, lanes) : splat(0);
  sums += channel;
  for (Size tap = 0; tap < taps_of(c); tap++, reads += RUN, sums += c->result.channels) {
    Vector halves[2] = {load(sums, lanes)};
    UNROLLED(int i = 0; i < RUN; i++) halves[i % 2] += results[i] * load(reads[i] + channel, lanes);
    store(sums, lanes, halves[0] + halves[1]);
  }
}

static void process_lines(const void *job, Size index, Size worker) {
  const Depthwise *d = job;
  const Convolution c = *d->convolution;
  const Size channels = c.result.channels, whole = channels / LANES * LANES;
  const float **reads = d->reads + worker * (taps_of(&c) + 1) * RUN;
  float *sums = d->parts ? d->parts + index * taps_of(&c) * channels : NULL;
  if (sums) clear_floats(sums, taps_of(&c) * channels);
  for (Size line = index * d->shard; line < least((index + 1) * d->shard, d->lines); line++) {
    for (Position at = {line / c.sweep.y.count, line % c.sweep.y.count, 0}; at.x < c.sweep.x.count; at.x += RUN) {
      find_reads(d, reads, at);
      if (sums) {
        for (Size channel = 0; channel < whole; channel += LANES) collect_run(&c, reads, at, channel, LANES, sums);
        if (whole < channels) collect_run(&c, reads, at, whole, channels - whole, sums);
      } else {
        for (Size channel = 0; channel < whole; channel += LANES) convolve_run(&c, reads, at, channel, LANES);
        if (whole < channels) convolve_run(&c, reads, at, whole, channels - whole);
      }
    }
  }
}

static void sweep_lines(Call *call, const Convolution *c, bool is_for_weights) {
  const Size channels = c->result.channels, size = taps_of(c) * channels;
  const Team team = team_for(call, positions(&c->sweep) * (size + channels) / LANES);
  float *zeros = scratch(call, channels);
  clear_floats(zeros, channels);
  Depthwise d = {c, zeros, (const float **)scratch(call, team.threads * (taps_of(c) + 1) * RUN * 2)};
  d.lines = c->sweep.batch * c->sweep.y.count, d.shard = pieces(d.lines, 8 * team.threads);
  const Size shards = pieces(d.lines, d.shard);
  d.parts = is_for_weights ? scratch(call, shards * size) : NULL;
  parallel(team, shards, process_lines, &d);
  if (is_for_weights) add_partial_sums(call, c->weights.data, d.parts, shards, size, size);
}

void depthwise(Call *call, const Convolution *c) { sweep_lines(call, c, false); }
void depthwise_weights(Call *call, const Convolution *c) { sweep_lines(call, c, true); }
