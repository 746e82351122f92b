"""What verl, slime, TRL and PEFT call our settings. They are only suggested, as meanings differ."""

_THEIR_NAMES = {
    "algorithm.averaging": "loss_agg_mode loss_type",
    "algorithm.clip_high": "clip_ratio_high eps_clip_high epsilon_high",
    "algorithm.clip_low": "clip_ratio clip_ratio_low eps_clip",
    "algorithm.kl_beta": "beta kl_coef kl_loss_coef",
    "algorithm.mask_truncated": "mask_truncated_completions",
    "data.label_column": "label_key",
    "data.max_prompt_tokens": "max_prompt_length",
    "data.prompt_column": "input_key prompt_key",
    "data.source": "prompt_data train_dataset train_files",
    "engine.micro_batch_tokens": "max_tokens_per_gpu ppo_max_token_len_per_gpu",
    "eval.every": "eval_interval eval_steps test_freq",
    "eval.source": "eval_dataset eval_prompt_data val_files",
    "lora.alpha": "lora_alpha",
    "lora.rank": "lora_r lora_rank r",
    "lora.targets": "lora_target_modules target_modules target_parameters",
    "model.path": "hf_checkpoint model_name_or_path",
    "optimizer.lr": "learning_rate",
    "reward.function": "custom_reward_function custom_rm_path reward_funcs rm_type",
    "rl.group": "n n_samples_per_prompt num_generations",
    "rl.prompts": "batch_size rollout_batch_size train_batch_size",
    "rl.steps": "max_steps num_rollout total_training_steps",
    "run.epochs": "num_epoch num_train_epochs total_epochs",
    "run.keep_best": "load_best_model_at_end",
    "run.out": "output_dir",
    "run.save_every": "save_freq save_interval save_steps",
    "sampling.max_tokens": "max_completion_length max_response_length rollout_max_response_len",
    "sampling.stop": "rollout_stop stop_strings",
    "tools.max_turns": "max_assistant_turns max_tool_calling_iterations",
}

SYNONYMS = {name: key for key, names in _THEIR_NAMES.items() for name in names.split()}
