"""Options as people write them, checked once and turned into one canonical form."""

from slurmfun._options.drmaa import from_drmaa
from slurmfun._options.keywords import MEMORY_OPTIONS, OWN_OPTIONS, Options
from slurmfun._options.layers import Layer, merge, normalize, with_implied
from slurmfun._options.profiles import Profile, load_profile
from slurmfun._options.resources import (
    Resources,
    amount_of,
    count_gpus,
    cpus_on_node,
    learned_options,
    most_nodes,
    one_node_for_gpus,
    resources_of,
    several_tasks,
    to_flags,
    without_auto,
)
from slurmfun._options.retry import Retry, RetryPolicy
from slurmfun._options.units import format_duration, format_size, parse_duration, parse_size, parse_slurm_time
from slurmfun._options.values import with_env
