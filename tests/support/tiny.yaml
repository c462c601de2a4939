model: {dtype: float32, backend: torch}
data: {train: "builtin:arithmetic"}
rollout: {prompts: 2, group_size: 4, max_new_tokens: 6}
trainer: {steps: 2, threads: 1}
reward: {workers: 1, max_failures: 0}
