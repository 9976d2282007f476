"""The keys under which the callback stores its entries in a Lightning checkpoint."""

# Where the live weights go, as with Lightning's own WeightAveraging, when the average is the model.
LIVE_KEY = "current_model_state"
# The key of the first callback's average. That of the next one ends in "_1".
AVERAGE_KEY = "fsdp_ema"
# It lists the keys of the live weights that a hook has taken out of "state_dict".
NOT_IN_STATE_DICT_KEY = "fsdp_ema_not_in_state_dict"
