"""The columns of rollouts: sampled answers, each with a reward or an advantage. NaN stands for a value not given."""

import numpy as np

from packing.core.columns import Column

# From the rows. Rewards are float64, since only their differences count, and those may be small beside an offset.
ROLLOUT_REWARD = Column("reward", "example", np.float64, fill=np.nan)
ADVANTAGE = Column("advantage", "token", np.float32, fill=np.nan)
OLD_LOG_PROBS = Column("old_log_probs", "token", np.float32, fill=np.nan)

# Of the example's whole group, wherever its other examples go. See stream/pack/group_statistics.py.
GROUP_SIZE = Column("group_size", "example", np.int32)  # in rollouts
GROUP_MEAN = Column("group_mean", "example", np.float64, fill=np.nan)  # of the rewards
# The rewards' standard deviation. With no rewards, the largest advantage by size. So 0 means nothing to learn.
GROUP_DEVIATION = Column("group_deviation", "example", np.float64, fill=np.nan)
GROUP_SHARE = Column("group_share", "example", np.float32)  # adds up to 1 over the group's examples that keep a target

ROLLOUT_COLUMNS = (ROLLOUT_REWARD, ADVANTAGE, OLD_LOG_PROBS, GROUP_SIZE, GROUP_MEAN, GROUP_DEVIATION, GROUP_SHARE)
