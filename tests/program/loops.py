"""Training steps as users write them. Each takes a network, an image and the step's number."""

import torch


def loss_of(outputs):
    return sum(y.float().square().mean() for y in outputs)


def one_pass(net, x, step):
    loss_of(net(x)).backward()


def accumulates(net, x, step):
    one_pass(net, x, step)
    one_pass(net, x.flip(3), step)


def two_forwards(net, x, step):
    (loss_of(net(x)) + loss_of(net(x.flip(3)))).backward()


def drops_a_forward(net, x, step):
    net(x.flip(3))
    one_pass(net, x, step)


def leaves_an_output_unused(net, x, step):
    loss_of(net(x)[:1]).backward()


def changes_size(net, x, step):
    one_pass(net, x, step)
    one_pass(net, x[..., :24].contiguous(), step)


def two_sizes_before_a_backward(net, x, step):
    (loss_of(net(x)) + loss_of(net(x[..., :24].contiguous()))).backward()


def writes_data(net, x, step):
    next(net.parameters()).data.mul_(-1)
    one_pass(net, x, step)


def rebinds_data(net, x, step):
    if step == 3:
        weight = next(net.parameters())
        weight.data = -weight.data
    one_pass(net, x, step)


def casts(net, x, step):
    if step == 3:
        net.half().float()
    one_pass(net, x, step)


def unfreezes_a_layer(net, x, step):
    net.model[2].requires_grad_(step >= 3)
    one_pass(net, x, step)


def freezes_a_norm(net, x, step):
    net.model[4].norm.train(step < 3)
    one_pass(net, x, step)


def retains_the_graph(net, x, step):
    outputs = net(x)
    loss_of(outputs[:1]).backward(retain_graph=True)
    net(x.flip(3))
    loss_of(outputs).backward()


def adds_a_hook(net, x, step):
    if step == 3:
        net.model[4].register_forward_hook(lambda _, __, y: y * 1.5)
    one_pass(net, x, step)


def hooks_a_weight(net, x, step):
    if step == 3:
        net.model[4].filter.weight.register_hook(lambda grad: -grad)
    one_pass(net, x, step)


def changes_the_outputs(net, x, step):
    loss_of([y.mul_(2) for y in net(x)]).backward()


def differentiates_the_input(net, x, step):
    x = x.clone().requires_grad_()
    one_pass(net, x, step)
    one_pass(net, x.detach() + x.grad.sign(), step)


def under_autocast(net, x, step):
    with torch.autocast(x.device.type, torch.bfloat16):
        outputs = net(x)
    loss_of(outputs).backward()


def validates_between_steps(net, x, step):
    with torch.inference_mode():
        scale = net.eval()(x)[0].mean().item()
    one_pass(net.train(), x + scale / 100, step)


LOOPS = [
    one_pass,
    accumulates,
    two_forwards,
    drops_a_forward,
    leaves_an_output_unused,
    changes_size,
    two_sizes_before_a_backward,
    writes_data,
    rebinds_data,
    casts,
    unfreezes_a_layer,
    freezes_a_norm,
    retains_the_graph,
    adds_a_hook,
    hooks_a_weight,
    changes_the_outputs,
    differentiates_the_input,
    under_autocast,
    validates_between_steps,
]


def trained(model, loop, images, wrap=lambda model: model):
    """Weight decay and momentum would move a weight that got zeros in place of no gradient."""
    net = wrap(model)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, weight_decay=0.1)
    for step, x in enumerate(images):
        loop(net, x, step)
        optimizer.step()
        optimizer.zero_grad()
    return list(model.state_dict().values())
