// Arguments and launch shapes of a GDN layer's convolution and recurrence.
#pragma once

constexpr int kGdnKeySize = 128;
constexpr int kGdnTaps = 4;        // of the convolution
constexpr int kGdnRowLanes = 8;    // that hold one row of a head's state
constexpr int kGdnBlockRows = 16;  // of the state, and also the tokens that a block stages at once
constexpr int kConvolutionThreads = 128;
constexpr int kConvolutionTokens = 16;                    // that a thread takes at once
constexpr int kStepMaxTokens = 16;                        // of a sequence, in the fused step
constexpr int kShortStepTokens = 8;                       // in its smaller kernel
constexpr int kStepThreads = kGdnKeySize * kGdnRowLanes;  // of a head, which is square
constexpr int kDraftBlocks = 4;  // that share a head and its threads, for several tokens

constexpr int kReplayThreads = 256;
constexpr int kReplayLayers = 64;  // of one launch, whose arguments may take 4 KB

// All of it is read on the device, so one captured graph serves any batch.
struct GdnBatch {
  const int* starts;    // of each sequence's tokens, and the end of the last
  const int* lengths;   // of each context, which ends with those tokens
  const int* tables;    // [sequence][slot]
  const int* accepted;  // tokens of the sequence's last step; null without speculation
  const int* drafts;    // among its tokens now, or negative; null without speculation
  long long table_stride;
  int table_size;
  int slot_tokens;  // of context, after which a sequence moves on to its next slot
  int sequences, tokens;
};

struct GdnCache {
  void* histories;  // [slot][input][channel]
  void* states;     // [slot][head][value_size][kGdnKeySize]
  void* gates;      // FP32 [slot][draft][head][2], of the last step's drafts
  long long history_stride, state_stride;
  int slots;
  int max_drafts;  // a history has kGdnTaps - 1 inputs and this many more
};

// Rows with any distance between them.
struct TokenRows {
  const void* values;
  long long stride;
};

struct GdnArgs {
  GdnBatch batch;
  GdnCache cache;
  TokenRows qkv, b, a;  // FP16, but for the recurrence's qkv, which has been convolved
  const void* taps;     // [channel][kGdnTaps]
  const float* log_rates;
  const void* decay_biases;
  void* out;  // FP32 until the gated norm has brought it into FP16's range
  int key_heads, heads, value_size;
  // The fused step's.
  TokenRows z;
  const void* norm_weight;
  unsigned* arrivals;  // [sequence][the key heads, then the heads], zero between launches
  float* readouts;     // [token][head][value], where the blocks of a head meet
  float eps;
  bool silu;
};

struct GdnReplayLayer {
  const void* histories;
  void* states;
  const void* gates;
  const void* taps;
  const int* tables;  // [request][column]
};

// All layers have the same sizes and strides.
struct GdnReplayArgs {
  const long long* requests;  // [sequence]: its index in the three below, or negative
  const int* accepted;        // tokens of the request's last step
  const int* columns;         // of its table, where that step ran; null for the first
  const int* lengths;         // of its context; if given, the replay ends where a slot does
  long long history_stride, state_stride, table_stride;
  int request_count, table_size, slot_tokens, slots, max_drafts;
  int key_heads, heads, value_size;
  GdnReplayLayer layers[kReplayLayers];
};
