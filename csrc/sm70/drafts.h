// Arguments of the kernels that choose, extend and accept drafts, shared with their bindings.
#pragma once

#include "common/packed_weight.h"

constexpr int kDraftCandidates = 256;  // of a row of logits, and the threads that choose among them
constexpr int kCandidateThreads = 1024;
constexpr int kCandidateMaxUnits = 1 << 16;  // of a row, since 16 bits of a candidate name its unit
constexpr int kLookupThreads = 1024;
constexpr int kLookupLongestMatch = 32;  // beyond which a later match wins
constexpr int kLookupMaxText = 1 << 24;

constexpr int kScreenRows = 128;  // of a part of the vocabulary
constexpr int kScreenTeams = 2;   // and so many of those rows are scored
constexpr int kScreenThreads = kScreenTeams * kScreenRows;
constexpr int kUnitSigns = 128;
constexpr int kProjectThreads = 512;
constexpr int kScreenDirections = 32;
// What a screen needs of x beside its codes: x along each direction, the codes' step, and their
// sum.
constexpr int kScreenStep = kScreenDirections, kScreenSum = kScreenStep + 1;
constexpr int kScreenTerms = kScreenSum + 1;

struct ProjectDraftArgs {
  const void* x;           // FP16
  const void* directions;  // FP16, and then the column scales
  void* codes;             // int8 [row][units * kUnitSigns]
  float* terms;            // [row][kScreenTerms]
  unsigned* candidates;    // which it empties
  int groups, units;
};

struct ScreenDraftArgs {
  PackedWeight head;
  const void* x;
  const void* signs;        // [part][unit][kScreenRows] of 16 bytes
  const float* scales;      // [part][kScreenRows]
  const void* corrections;  // FP16 [part][kScreenRows][kScreenDirections]
  const void* codes;
  const float* terms;
  unsigned* candidates;
  int units, tokens;
};

struct DraftCandidatesArgs {
  const void* logits;    // FP16
  unsigned* candidates;  // [row][kDraftCandidates]
  long long stride;      // between rows, in units
  int units;
};

struct DraftSampling {
  const long long* requests;   // [row]: its index in the others, or negative
  const long long* positions;  // [row], of the token before the draft
  const float* temperatures;
  const long long* seeds;
  const int* top_k;
  const float* top_p;
  int request_count;
};

struct ChooseDraftArgs {
  DraftSampling sampling;
  const unsigned* candidates;  // [row][rank][kDraftCandidates]
  long long* drafts;
  int ranks, rank_tokens;
};

struct DraftNoiseArgs {
  DraftSampling sampling;
  const long long* tokens;  // [row][width]
  float* noise;
  int width;
};

struct AcceptDraftsArgs {
  const long long* tokens;  // [row]: what the target sampled
  const int* inputs;        // [row]: the token before it, so the draft for the row before
  const int* starts;        // of each sequence's rows, and the end of the last
  long long* accepted;      // [sequence][width]
  int* counts;
  int rows, width;
};

struct LookupArgs {
  const int* texts;  // [request][text_size]
  const int* lengths;
  const long long* requests;  // [sequence]: its index in those two, or negative
  long long* drafts;          // [sequence][width]
  long long text_stride, draft_stride;
  int request_count, text_size, known, width;
};
