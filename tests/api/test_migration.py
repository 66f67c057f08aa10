"""What users saved, in each format, opens whole. `stored/write.py` made the files."""

import pickle
import subprocess
import sys
from io import BytesIO
from pathlib import Path

import pytest
import torch

import avp_fx
from avp_fx.core.storage import FORMAT

pytestmark = pytest.mark.cpu
FOLDER = Path(__file__).parent / "stored"


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request):
    with torch.no_grad():
        yield torch.load(FOLDER / f"format_{request.param}.pt", weights_only=False)


def figures(result):
    result = result[..., 1, 2] if len(result.shape) == 4 else result
    return result.mean, result.covariance(), *result.interval(0.8)


def test_results_and_modules_give_what_they_gave(stored):
    for name, result in stored["results"].items():
        assert type(result) is avp_fx.Moments
        torch.testing.assert_close(figures(result), stored["figures"][name])
    for name, net in stored["modules"].items():
        assert type(net) is avp_fx.Transformed
        torch.testing.assert_close(figures(net(stored["x"])), stored["figures"][name], atol=1e-5, rtol=1e-4)
    assert stored["results"]["sigmoid"].is_probability


def test_samplers_reports_functions_and_errors_open(stored):
    sampler, *views = stored["samplers"]
    assert (sampler(stored["x"]).var > 0).all()
    assert not any(torch.equal(view(stored["x"]), view(stored["x"])) for view in views)
    assert stored["report"].samples == 64 and "worth" in str(stored["report"])
    assert stored["report"].info_worth is None or "info_worth" in str(stored["report"])
    assert stored["plan"].sites[0].rate == 0.5 and "exact" in str(stored["plan"])
    assert len(stored["functions"]) >= 10 and all(
        f is getattr(avp_fx, f.__name__) for f in stored["functions"]
    )
    assert isinstance(stored["error"], avp_fx.OptionError) and str(stored["error"]) == "a message"


def test_an_opened_module_still_takes_a_state_dict(stored):
    frozen, state = stored["modules"]["frozen"], stored["modules"]["conformal"].state_dict()
    frozen.load_state_dict(state | {"model.4.bias": state["model.4.bias"] + 1})
    mean, covariance, *_ = stored["figures"]["conformal"]
    torch.testing.assert_close(figures(frozen(stored["x"]))[:2], (mean + 1, covariance))


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_a_new_pickle_names_public_classes_only(stored, protocol):
    named = set()

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name.partition(".")[0]))
            return super().find_class(module, name)

    again = Watching(BytesIO(pickle.dumps(stored, protocol))).load()
    own = {pair for pair in named if pair[0].startswith("avp_fx")}
    assert ("avp_fx", "Moments") in own and own <= {("avp_fx", name) for name in avp_fx.__all__}
    torch.testing.assert_close(figures(again["results"]["indexed"]), stored["figures"]["indexed"])


@pytest.mark.parametrize("saved", [avp_fx.Moments(torch.ones(2), 1.0), avp_fx.transform(torch.nn.Dropout())])
def test_a_later_format_is_refused(saved):
    state = saved.__getstate__()
    assert state["format"] == FORMAT
    with pytest.raises(avp_fx.AvpError, match="Upgrade"):
        object.__new__(type(saved)).__setstate__(state | {"format": FORMAT + 1})


def test_the_first_format_opens_before_anything_imports_the_package():
    script = "import sys, torch; print(torch.load(sys.argv[1], weights_only=False)['report'].samples)"
    command = [sys.executable, "-c", script, FOLDER / "format_1.pt"]
    assert subprocess.check_output(command, cwd=FOLDER.parents[2], text=True).split() == ["64"]
