// Arguments of the kernels that choose, extend and accept drafts, shared with their bindings.
#pragma once

constexpr int kDraftCandidates = 256;  // of a row of logits, and the threads that choose among them
constexpr int kCandidateThreads = 1024;
constexpr int kCandidateMaxUnits = 1 << 16;  // of a row, since 16 bits of a candidate name its unit
constexpr int kLookupThreads = 1024;
constexpr int kLookupLongestMatch = 32;  // beyond which a later match wins
constexpr int kLookupMaxText = 1 << 24;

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
