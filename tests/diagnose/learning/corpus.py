"""Every step by name. `FAULTY` gives `(build(broken), the kinds that name its cause)`."""

import os

import faulty_assorted
import faulty_gradients
import faulty_losses
import faulty_tokens
import faulty_updates
import healthy_models
import healthy_objectives
import healthy_tokens
import healthy_unusual
import healthy_updates

_HEALTHY = healthy_models, healthy_objectives, healthy_tokens, healthy_updates, healthy_unusual
_FAULTY = faulty_gradients, faulty_losses, faulty_tokens, faulty_updates, faulty_assorted

HEALTHY = {name: build for module in _HEALTHY for name, build in module.HEALTHY.items()}
FAULTY = {name: case for module in _FAULTY for name, case in module.FAULTY.items()}
SUSPICIOUS = faulty_losses.SUSPICIOUS
# Which of them the tests take: all, or every so many for a quick second lane.
SAMPLE = slice(None, None, int(os.environ.get("COURSE_CORPUS_EVERY", 1)))

assert len(HEALTHY) == sum(len(module.HEALTHY) for module in _HEALTHY), "a name is used twice"
assert len(FAULTY) == sum(len(module.FAULTY) for module in _FAULTY), "a name is used twice"
