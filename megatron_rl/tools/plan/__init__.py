"""What a run costs, from its config and its model's shape alone: FLOPs, memory and the layouts that fit."""
