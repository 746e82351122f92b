#pragma once

// The one definition of the model. The sampler and the trainer both call `forward` and `head_forward`; they
// differ in their batches, and in what their activations keep.

#include "model/pass.h"

namespace halfbyte {

/// The head's buffers for a chunk of `rows` (row, target) pairs, so a whole sequence's logits are never held.
struct HeadBuffers {
  HeadBuffers() = default;
  HeadBuffers(Arena& arena, const Model& model, Index rows, bool for_backward);

  Tensor logits;
  HeadQuery* queries = nullptr;
  HeadResult* results = nullptr;
  Tensor d_log_prob;
  Tensor d_logits;
  Tensor d_input;
};

/// From tokens to the final norm's output.
void forward(const Pass& pass);

/// After a `forward` with drafts, takes some of its drafted rows into their sequences' states. The batch has
/// the same rows, and only its spans of accepted ones have a state.
void accept_drafts(const Pass& pass);

// The first two steps of `forward`, for those who run a layer at a time.
void embed(const Pass& pass, const Tensor& y);
void fill_rotaries(const Pass& pass);

/// The first half of `head_forward`.
void head_logits(const Pass& pass, const HeadBuffers& head, const Tensor& rows);

/// Answers the queries in `head` about `rows`, a slice of the batch's head rows.
void head_forward(const Pass& pass, const HeadBuffers& head, const Tensor& rows, Index drawable);

/// Takes the chunk that `head_forward` just ran from `head.d_log_prob` back to `d_normed`, which it adds to.
void head_backward(const BackwardPass& pass, const HeadBuffers& head, const Tensor& rows);

/// Its second half, from `head.d_logits` on.
void head_logits_backward(const BackwardPass& pass, const HeadBuffers& head, const Tensor& rows);

/// From `d_normed` back to the embedding. `order` lists the rows by token, and `sorted_tokens` their tokens.
void backward(const BackwardPass& pass, const Tensor& order, const Tensor& sorted_tokens);

}  // namespace halfbyte
