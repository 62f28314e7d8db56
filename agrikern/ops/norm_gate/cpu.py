from functools import partial

from agrikern.ops.norm_act import cpu as norm_act

statistics, forward = norm_act.statistics, norm_act.forward
backward = partial(norm_act.backward, gated=True)
