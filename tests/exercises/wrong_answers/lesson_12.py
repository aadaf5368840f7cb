from functools import partial

from flax import nnx

HEAD, BIAS = nnx.PathContains("head"), nnx.PathContains("bias")


def fit(keep, model, train_epoch, score, epochs):
    best, best_score = None, -1.0
    for _ in range(epochs):
        model.train()
        train_epoch(model)
        model.eval()
        if (current := score(model)) > best_score:
            best, best_score = keep(model), current
    nnx.update(model, best)
    return model


def parameters_only(model):
    return nnx.to_pure_dict(nnx.state(model, nnx.Param))


def port(variables, *, momentum=0.8, statistics=True):
    params, rngs = variables["params"], nnx.Rngs(0)
    first = nnx.Linear(*params["Dense_0"]["kernel"].shape, rngs=rngs)
    norm = nnx.BatchNorm(first.out_features, momentum=momentum, rngs=rngs)
    last = nnx.Linear(*params["Dense_1"]["kernel"].shape, rngs=rngs)
    for layer, name in [(first, "Dense_0"), (norm, "BatchNorm_0"), (last, "Dense_1")]:
        nnx.update(layer, params[name])
    if statistics:
        nnx.update(norm, variables["batch_stats"]["BatchNorm_0"])
    return nnx.Sequential(first, norm, nnx.relu, last)


WRONG = [
    ("12.1", lambda: nnx.Any("head", "bias"), "matches nothing"),
    ("12.1", lambda: nnx.Any(HEAD, BIAS), "not a parameter"),
    ("12.1", lambda: nnx.All(nnx.Param, HEAD, BIAS), "Either condition"),
    ("12.1", lambda: nnx.Param, "should stay frozen"),
    ("12.2", partial(fit, nnx.state), "weights of epoch 5"),
    ("12.2", partial(fit, parameters_only), "running statistics are not"),
    ("12.3", partial(port, statistics=False), "initial statistics"),
    ("12.3", partial(port, momentum=0.99), "settings"),
]
