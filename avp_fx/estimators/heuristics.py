"""The numbers that steer a plan, each with its reason. An estimator's `work` only counts its own kernels."""

from typing import Any

# Work is counted in multiply-adds for one row. A pass over an entry in memory takes as long as this many.
ENTRY_WORK = 8
# Starting an operator takes about 3 µs, or 2¹⁷ multiply-adds, which a batch of 128 rows shares.
LAUNCH_WORK = 2**10
# Below this much work in the random nodes, bfloat16's casts cost more than its products save.
LEAST_WORK_FOR_BFLOAT16 = 2**17

# In forward passes. A sampling loop takes 30 or more, so a dearer plan would not replace it.
BUDGET = 40
# Where even the cheapest plan is near the budget or over it, a better one may cost this many times as much.
# The budget itself stretches by as much if that is the only way to a tolerated error.
LEEWAY = 1.5
# The error of about 30 samples. A plan with more is the last resort.
TOLERATED_ERROR = 0.03
# In place of a plan that disagrees with sampling, one may cost this many budgets, or a millisecond a row.
STRONGER_COST, SMALL_WORK = 4, 2**25
# So many such plans are tried, untraced, which keeps the columns of every node: up to 1 GiB of them.
MOST_STRONGER_PLANS, MOST_ENTRIES_TO_TRY = 10, 2**28

# Errors are squared, and in units of the true variance: about 1 / worth. They only rank plans.
# What the Gaussian fit of each nonlinear step leaves, whichever estimators run.
ERROR_OF_A_FIT = 1e-4
# Gives an exact plan a score, so that the cheapest of them wins.
LEAST_ERROR = 1e-5
# At the least rank below. Between layers a sketch only tells each nonlinearity how wide its input is.
OUTPUT_SKETCH_ERROR, HIDDEN_SKETCH_ERROR, SUBSPACE_ERROR = 0.02, 0.002, 0.001
# Once all masks have exact columns, a sketch holds only what the nonlinearities add.
LEAST_SKETCHED_SHARE = 0.1
# A linear model overshoots where a deep network saturates. The quadrature takes out most of that.
SATURATION_ERROR, QUADRATURE_ERROR = 0.02, 0.004
# Times 1 / (n³ p (1 − p)), for a Gaussian fitted to a sum of n masks. A lone mask does far less harm: it
# switches a residual branch, in which the network is nearly linear.
FEW_MASKS_ERROR, LONE_MASK_ERROR = 8, 0.04
# For a rate that is a tensor, on whose value no plan may depend. It is high, so that no drop counts as rare.
UNKNOWN_RATE = 0.5
# Times p (Σ p)², for taking the effects of single drops to add. Where more than two drops are expected, a
# single one is no guide, and the masks' sum is closer to Gaussian.
JOINT_DROPS_ERROR, MOST_EXPECTED_DROPS = 0.03, 2
# Probabilities are integrated less well over many columns than over a small matrix, and more slowly.
MANY_COLUMNS_ERROR = 1e-4
# An output that has lost some of its correlations counts as a poor estimate.
UNTRACKED_AXIS_ERROR = 0.01

# The fewest columns that keep the deviation's bias small. Neighbouring positions pool their evidence, and
# the features of an output cannot. The planner doubles these while that pays.
MAP_RANK, FEATURE_RANK, HIDDEN_RANK, SUBSPACE_RANK = 8, 32, 4, 8
# The features of a transformer's residual stream can too, if there are this many.
STREAM_RANK, NARROWEST_STREAM = 8, 64
# Beyond this the error is the Gaussian fits'. A `rank` that the user gives has no limit.
MOST_RANK = 128
# What `cov="lowrank"` promises.
MOST_LOW_RANK_COLUMNS = 64
# Each row of a swept result holds a matrix of this size squared, whose factor is unrolled in the graph.
MOST_SWEEPS = 128
# Each nonlinearity between the sweeps and an output adds a column for each of its entries.
MOST_TAIL_COLUMNS = 256
# Each case costs a pass or more, and holds a copy of every activation.
MOST_CASES = 64
# With more outputs, no single direction of the noise dominates.
MOST_OUTPUTS_FOR_QUADRATURE = 4
# On fine-tuned taggers and readers a third direction gains less than it costs, and with two a sketch of this
# rank beats a plain one of `FEATURE_RANK`, by about this error.
DEFLATED_DIRECTIONS, DEFLATED_RANK, UNDEFLATED_ERROR = 2, 24, 0.005
# Each class is a sweep of the last layer. With more, a few directions hold little of the variance.
MOST_TOKEN_CLASSES = 64
# A graph whose rows are this small can be exact, which is worth a capture for each length.
TINY_ROW = 64

# The ranks at which an entry's own sketch counts for half beside its pool's. Positions and hidden features
# are much alike; the features of an output, such as its classes, are not.
HALF_TRUST_IF_ALIKE, HALF_TRUST_IF_DISTINCT = 12, 2
# A residual stream keeps its columns from sum to sum, so each sum would count the same noise once more.
HALF_TRUST_IN_A_STREAM = 100
# Among uneven features, one with this many times the mean variance counts for half in their pool. An entry's
# variance stays within this many standard errors of what its own columns show.
OUTSIZED_VARIANCE, MOST_STANDARD_ERRORS = 30, 2.5
# The side of the window over which a map pools its sketch: small enough to follow an edge.
NEIGHBOURHOOD = 8
# A position below this share of the map's mean variance counts for less in the ratio's regression on the
# level; and levels that vary less than this, squared, are too alike to give a slope.
QUIET_LEVEL, LEAST_LEVEL_SPREAD = 0.01, 0.005
# Scaling so few columns to their variances would weaken their correlations.
MOST_UNSCALED_COLUMNS = 4
# A sketched sum within two standard errors of zero is taken as zero.
SQUARED_STANDARD_ERRORS = 4
# A secant can overshoot, and no entry's variance is all due to one direction.
LEAST_SHARE_LEFT = 0.1
# A head with this many outputs, and this many for each input, is kept as a product.
NARROWEST_WIDE_HEAD, LEAST_WIDENING = 2048, 4
# A vocabulary's variances take one direction whole for so many columns. About this many words, and at most
# one in so many, stand for all; and this many of the likeliest are worked out in full.
COLUMNS_FOR_A_DIRECTION, SURVEYED_WORDS, LEAST_WORD_STRIDE, LIKELY_WORDS = 8, 1024, 16, 64
# In a wider layer, each entry's own curvature is a trifle beside what the entries do together.
WIDEST_NARROW_LAYER = 64

# About what `net.tune` reaches. It measures the true figure.
FITTED_ERROR = 0.01
# A context costs four products of this width for each feature.
CONTEXT_UNITS = 16
# With so many inputs, each output of a dense layer sees nearly the same mix of their variances.
LEAST_INPUTS_TO_AVERAGE = 256


def factors(features: int) -> int:
    """How many a fitted output has. Each is a number for every position, which counts on a map."""
    return 8 if features <= 32 else 32


def most_entries_to_stack(device: str) -> int:
    """Of the weights that the subspace takes together. On a CPU the copy costs more than it saves."""
    return 0 if device == "cpu" else 2**22


def error_left(rank: int, least: int) -> float:
    """The share of the error at the `least` rank that is left at `rank`. More columns can remove half."""
    return (1 + least / rank) / 2


def doubling_prefixes(items: list[Any]) -> list[list[Any]]:
    """The first 1, 2, 4, … and all of them: few enough to compare them all."""
    return [items[: 1 << power] for power in range((2 * len(items) - 1).bit_length()) if items]
