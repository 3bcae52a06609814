"""Push-T driven by a trained chunking policy: the env, the policy, its training and the task."""
