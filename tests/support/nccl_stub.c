/* A stand-in for NCCL that sums between the processes of one machine, through a file, in the order of its stream.
 *
 * NCCL_STUB_FAULT spoils it, from the allreduce with the number NCCL_STUB_FROM on, and on the last rank alone:
 *   refuse  joining fails, and the others wait for it    wrong  a sum is off by one
 *   hang    the stream of every rank stays busy          fail   likewise, but this rank learns of an error */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "stand_in.h"

int cudaGetDevice(int *index);
int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data);

enum { SUCCESS, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE, REMOTE_ERROR };
enum { SUM = 0, FLOAT32 = 7, MOST_RANKS = 8, PIECE = 1 << 18 };

typedef struct { char path[128]; } Id;
typedef struct {
    atomic_long arrivals;
    long told[MOST_RANKS];
    float pieces[MOST_RANKS][PIECE];
} Board;
typedef struct { Board *board; int size, rank, gpu, error; long meetings, calls; void *held; } Group;
typedef struct { Group *group; const float *source; float *target; size_t count; int is_wrong; } Sum;

static int has_fault(const Group *group, const char *fault) {
    const char *asked = getenv("NCCL_STUB_FAULT"), *from = getenv("NCCL_STUB_FROM");
    return asked && !strcmp(asked, fault) && group->calls >= (from ? atol(from) : 0);
}

static int is_last(const Group *group) { return group->rank == group->size - 1; }

static void meet(Group *group) {
    long everyone = ++group->meetings * group->size;
    for (group->board->arrivals++; group->board->arrivals < everyone;) usleep(100);
}

int ncclGetVersion(int *version) { return *version = 22809, SUCCESS; }

const char *ncclGetErrorString(int status) {
    return status == REMOTE_ERROR ? "remote process exited or there was a network error"
         : status == INVALID_USAGE ? "invalid usage" : "stand-in failure";
}

const char *ncclGetLastError(Group *group) { return ""; }

int ncclGetUniqueId(Id *id) {
    memset(id, 0, sizeof *id);
    snprintf(id->path, sizeof id->path, "%s/XXXXXX", getenv("NCCL_STUB_FOLDER"));
    int file = mkstemp(id->path);
    return file < 0 || ftruncate(file, sizeof(Board)) || close(file) ? SYSTEM_ERROR : SUCCESS;
}

int ncclCommInitRank(Group **made, int size, Id id, int rank) {
    int file = open(id.path, O_RDWR);
    if (file < 0 || size > MOST_RANKS || rank >= size) return INVALID_ARGUMENT;
    Group *group = calloc(1, sizeof *group);
    *group = (Group){mmap(NULL, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), size, rank};
    close(file);
    if (has_fault(group, "refuse") && is_last(group)) return SYSTEM_ERROR;
    cudaGetDevice(&group->gpu);
    group->board->told[rank] = group->gpu;
    meet(group);
    int status = SUCCESS;
    for (int one = 0; one < size; one++) /* As NCCL does, it refuses two ranks on one GPU. */
        for (int other = 0; other < one; other++)
            if (group->board->told[one] == group->board->told[other]) status = INVALID_USAGE;
    meet(group);
    return *made = status ? NULL : group, status;
}

static void add_up(void *argument) {
    Sum *sum = argument;
    Group *group = sum->group;
    Board *board = group->board;
    board->told[group->rank] = sum->count;
    for (size_t start = 0; start < sum->count; start += PIECE) {
        size_t count = sum->count - start < PIECE ? sum->count - start : PIECE;
        memcpy(board->pieces[group->rank], sum->source + start, count * sizeof(float));
        meet(group);
        if (board->told[0] != sum->count) stand_in_note("illegal", NULL, 0, "an allreduce whose ranks differ in size");
        for (size_t at = 0; at < count; at++) {
            float total = 0;
            for (int rank = 0; rank < group->size; rank++) total += board->pieces[rank][at];
            sum->target[start + at] = total;
        }
        meet(group);
    }
    sum->target[sum->count - 1] += sum->is_wrong;
    free(sum);
}

int ncclAllReduce(const float *source, float *target, size_t count, int type, int how, Group *group, void *stream) {
    int selected;
    cudaGetDevice(&selected);
    int is_at_home = stand_in_gpu_of(source) == group->gpu && stand_in_gpu_of(target) == group->gpu;
    if (!count || type != FLOAT32 || how != SUM || !is_at_home || selected != group->gpu)
        return stand_in_note("illegal", stream, 0, "an allreduce that is no sum of floats on its GPU"), INVALID_ARGUMENT;
    stand_in_note("allreduce", stream, count * sizeof(float), "nccl");
    if (has_fault(group, "hang") || has_fault(group, "fail")) {
        group->error = has_fault(group, "fail") && is_last(group) ? REMOTE_ERROR : SUCCESS;
        return stand_in_hold(group->held = stream, 1), SUCCESS;
    }
    Sum *sum = malloc(sizeof *sum);
    *sum = (Sum){group, stand_in_reach(source), stand_in_reach(target), count, has_fault(group, "wrong") && is_last(group)};
    group->calls++;
    return cudaLaunchHostFunc(stream, add_up, sum);
}

int ncclCommGetAsyncError(Group *group, int *error) { return *error = group->error, SUCCESS; }

int ncclCommAbort(Group *group) {
    if (group->held) stand_in_hold(group->held, 0);
    return stand_in_note("abort", NULL, 0, "nccl"), SUCCESS;
}
