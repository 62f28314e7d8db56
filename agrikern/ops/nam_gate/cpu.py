from agrikern.ops.norm_act.cpu import bind_backward, bind_forward, bind_statistics

__all__ = ["bind_backward", "bind_forward", "bind_statistics"]
