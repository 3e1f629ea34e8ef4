cache_config:
  cache_type: DBCache
  Bn_compute_blocks: 1
  warmup_interval: 2
  max_cached_steps: -1
  enable_taylorseer: true
  taylorseer_order: 2
  enable_separate_cfg: true
  num_inference_steps: 28
  steps_computation_mask: fast
