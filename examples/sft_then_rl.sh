#!/bin/sh
# SFT on worked solutions, and then RL on their final answers. Both train through the same 4-bit recipe.
#
#   examples/sft_then_rl.sh Qwen/Qwen3-0.6B train.jsonl held-out.jsonl runs/gsm8k
#
# Rows have a "question" and an "answer" that ends with "#### 42", as GSM8K's do. SFT learns the whole answer,
# and RL rewards the number. Further arguments go to both commands.
set -e
model=$1 data=$2 held_out=$3 out=$4
shift 4

halfbyte sft --model "$model" --data "$data" --set "eval.source=$held_out" --out "$out/sft" "$@"
halfbyte train --model "$out/sft/model" --data "$data" --set "eval.source=$held_out" --out "$out/rl" "$@"
