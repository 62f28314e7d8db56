from agrikern.ops.norm_act.gpu import bind_backward, bind_forward, bind_statistics

__all__ = ["bind_backward", "bind_forward", "bind_statistics"]
