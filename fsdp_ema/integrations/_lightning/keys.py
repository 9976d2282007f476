"""The keys under which the callback stores its entries in a Lightning checkpoint."""

# The key of the live weights, when "state_dict" holds the average. Lightning's own WeightAveraging
# uses the same key.
LIVE_KEY = "current_model_state"
# The key of the first callback's average. The second callback's key ends in "_1", and so on.
AVERAGE_KEY = "fsdp_ema"
# A callback's post-hoc averages are under the key of its average with this ending.
POSTHOC_ENDING = "_posthoc"
# The key of a list of state-dict keys: those which the live weights have, but which a hook has
# taken out of "state_dict".
NOT_IN_STATE_DICT_KEY = "fsdp_ema_not_in_state_dict"
