"""The driver's side of the models: the policy, the critic, and the weight sync to the engine."""
