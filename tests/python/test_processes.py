"""Threads, exits, forks and Ctrl-C, from Python and from C."""

import pickle
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_resume
import pytest
from support.command import ROOT, run
from support.plain_runs import chain, step_of

OPENING = """
import atexit, os, signal, threading, time
import numpy as np, onnx_resume
batch = dict(np.load("data.npz"))
"""


def program(folder, source):
    """What it prints. It must succeed."""
    command = [sys.executable, "-W", "ignore", "-c", OPENING + textwrap.dedent(source)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def assert_is_a_steps_state(found, start, batch):
    calm = start.trainer(threads=1)
    for _ in range(found.step):
        calm.step(batch)
    np.testing.assert_allclose(found.state()["w"], calm.to_run().state()["w"], atol=1e-6)


def test_threads_take_turns_on_a_trainer(tmp_path):
    start, batch = onnx_resume.load(chain(tmp_path, width=256)), dict(np.load(tmp_path / "data.npz"))
    trainer, calm = start.trainer(threads=1), start.trainer(threads=1)
    with ThreadPoolExecutor(3) as pool:
        work = [pool.submit(trainer.to_run) if i % 3 == 2 else pool.submit(trainer.step, batch) for i in range(60)]
    states, losses = [calm.to_run().state()], []
    for _ in range(40):
        losses.append(calm.step(batch))
        states.append(calm.to_run().state())
    assert sorted(each.result() for i, each in enumerate(work) if i % 3 < 2) == sorted(losses)
    for snapshot in (each.result() for each in work[2::3]):
        np.testing.assert_equal(snapshot.state(), states[snapshot.step])


def test_the_first_trainers_of_a_process_start_at_once(tmp_path):
    chain(tmp_path, width=8)
    source = """
        from concurrent.futures import ThreadPoolExecutor

        def first_loss(run):
            together.wait()
            return run.trainer(threads=1).step(batch)

        runs = [onnx_resume.load("run.onnx") for _ in range(8)]
        for _ in range(40):
            if (child := os.fork()) == 0:
                together = threading.Barrier(len(runs))
                with ThreadPoolExecutor(len(runs)) as pool:
                    os._exit(len(set(pool.map(first_loss, runs))) - 1)
            assert os.waitpid(child, 0)[1] == 0
    """
    program(tmp_path, source)


def test_saving_at_exit_while_a_daemon_thread_steps(tmp_path):
    start = onnx_resume.load(chain(tmp_path, width=256))
    source = """
        atexit.register(lambda: trainer.to_run().save("last.onnx"))
        trainer, under_way = onnx_resume.load("run.onnx").trainer(threads=2), threading.Event()

        def work():
            while True:
                trainer.step(batch)
                under_way.set()

        threading.Thread(target=work, daemon=True).start()
        under_way.wait()
    """
    for _ in range(3):
        program(tmp_path, source)
    assert step_of(tmp_path / "last.onnx") > 0
    assert_is_a_steps_state(onnx_resume.load(tmp_path / "last.onnx"), start, dict(np.load(tmp_path / "data.npz")))


def test_a_forked_child_uses_one_trainer_and_drops_another(tmp_path):
    start = onnx_resume.load(chain(tmp_path, width=512))
    source = """
        used, dropped = (onnx_resume.load("run.onnx").trainer(threads=2) for _ in range(2))
        dropped.step(batch)
        stepping = threading.Thread(target=lambda: [used.step(batch) for _ in range(30)])
        stepping.start()
        while used.to_run().step < 2:
            pass
        if (child := os.fork()) == 0:
            del dropped
            used.step(batch)
            used.to_run().save("child.onnx")
            raise SystemExit
        stepping.join()
        print(os.waitpid(child, 0)[1], used.to_run().step)
    """
    assert program(tmp_path, source) == "0 30\n"
    assert_is_a_steps_state(onnx_resume.load(tmp_path / "child.onnx"), start, dict(np.load(tmp_path / "data.npz")))


def test_ctrl_c_ends_a_step_and_leaves_the_state(tmp_path):
    chain(tmp_path, width=512, layers=30, rows=600)
    source = """
        trainer = onnx_resume.load("run.onnx").trainer(threads=1)
        main = time.pthread_getcpuclockid(threading.get_ident())

        def press_within_the_step():
            begun = time.clock_gettime(main)

            def press():
                while time.clock_gettime(main) < begun + 0.05:
                    time.sleep(0.001)
                os.kill(os.getpid(), signal.SIGINT)

            threading.Thread(target=press).start()
            trainer.step(batch)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            press_within_the_step()
        except KeyboardInterrupt:
            print("stopped at", trainer.to_run().step)
        # A handler that only takes note does not lose the step.
        signal.signal(signal.SIGINT, lambda *_: print("noted"))
        press_within_the_step()
        print("went on to", trainer.to_run().step)
    """
    assert program(tmp_path, source) == "stopped at 0\nnoted\nwent on to 1\n"


def test_a_c_host_forks_exits_and_saves_while_a_thread_steps(tmp_path):
    start, values = onnx_resume.load(path := chain(tmp_path, width=64)), np.zeros((64, 64), "float32")
    values[0, 0] = 1
    for _ in range(3):
        subprocess.run([ROOT / "build/bin/host", path, tmp_path / "last.onnx"], check=True, timeout=60)
    assert step_of(tmp_path / "last.onnx") >= 5
    assert_is_a_steps_state(onnx_resume.load(tmp_path / "last.onnx"), start, {"x": values, "y": values})


def test_a_pickle_is_the_whole_run(tmp_path):
    original = onnx_resume.load(chain(tmp_path, frozen=5000))
    pickled = pickle.dumps(original)
    assert pickle.loads(pickled).to_bytes() == original.to_bytes()
    with pytest.raises(onnx_resume.CorruptError, match="checksum is wrong for w"):
        pickle.loads(pickled.replace(original.state()["w"].tobytes(), bytes(64)))


@pytest.mark.slow
def test_a_pickle_has_no_limit_of_2_gb(tmp_path):
    import torch

    weight = torch.nn.Parameter(torch.zeros(1).expand(560_000_000))
    weight.data[0] = 0.5
    model = torch.nn.ParameterList([weight])
    options = {"optimizer": torch.optim.SGD([weight]), "graph": False, "plain_loop": True, "prove": False}
    with (tmp_path / "run.pkl").open("wb") as file:
        pickle.dump(onnx_resume.export(model, **options), file, protocol=5)
    with (tmp_path / "run.pkl").open("rb") as file:
        again = pickle.load(file)
    (tmp_path / "run.pkl").unlink()
    assert again.state()["0"][-1] == 0.5
    with pytest.raises(onnx_resume.UnsupportedError, match="2 GB"):
        again.to_bytes()


def within_memory(kilobytes, *arguments):
    script = f'ulimit -s 8192 && ulimit -v {kilobytes} && exec onnx-resume "$@"'
    return subprocess.run(["sh", "-c", script, "sh", *map(str, arguments)], capture_output=True, text=True, timeout=60)


def test_under_a_limit_on_memory(tmp_path):
    path, output = chain(tmp_path, width=64, layers=40, rows=100_000), ("-o", tmp_path / "next.onnx")
    train = ("train", path, "--data", tmp_path / "data.npz", "--steps", 2, *output)
    done = within_memory(700_000, *train, "--batch-size", 8, "--threads", 128)
    assert done.returncode == 0 and "of 128 threads" in done.stderr
    run("check", output[1])
    done = within_memory(700_000, *train, "--batch-size", 100_000, "--threads", 1)
    assert done.returncode == 1 and "ran out of memory. Lower --batch-size" in done.stderr
