"""The proof of a live Optax export, and of JAX functions that take a run over."""


def test_export(recorder, tmp_path):
    outcomes = recorder.call("jax", "optax_loops.proofs", folder=tmp_path)
    expected = {
        "right": "accepted",
        "a later milestone": "3099 updates from now",
        "another gradient": "in '0' differs by 200%",
        "no transformation": "`optimizer` is a str",
        "an unknown keyword": "`freeze` does not apply",
        "a second export": "`loss` cannot apply",
    }
    assert {case: outcomes[case] for case, text in expected.items() if text not in outcomes[case]} == {}


def test_dropout_and_penalties_must_be_the_runs(recorder):
    for right, *wrong in recorder.call("jax", "optax_loops.ports").values():
        assert right == "accepted" and all("does not train as the run does" in each for each in wrong)
