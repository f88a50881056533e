import gymnasium
import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from torch import nn
from torch.nn import functional as F

from libraries.common import DONE, STEPS, X, finish, folder_of


class Noise(gymnasium.Env):
    def __init__(self, action_space):
        self.observation_space, self.action_space = gymnasium.spaces.Box(-9, 9, (5,)), action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(None)[0], {}

    def step(self, action):
        return np.float32(self.np_random.normal(size=5)), self.np_random.normal(), False, False, {}


class Head(nn.Module):
    def __init__(self, policy, compute):
        super().__init__()
        self.policy, self.compute = policy, compute

    def forward(self, x):
        return self.compute(self.policy, x)


def actor_and_critic(policy, x):
    actor, critic = policy.mlp_extractor(x)
    return torch.cat([policy.action_net(actor), policy.value_net(critic)], 1)


def record(name, kind, compute, owner="", args=(), policy=None, refused=None, **settings):
    space = gymnasium.spaces.Box(-1, 1, (3,)) if kind is sb3.SAC else gymnasium.spaces.Discrete(2 + (kind is sb3.DQN))
    policy_kwargs = {"net_arch": [7, 7, 7], **(policy or {})}
    agent = kind("MlpPolicy", Noise(space), seed=0, policy_kwargs=policy_kwargs, **{"learning_rate": 0.01} | settings)
    folder = folder_of(name)
    agent.learn(32).save(folder / "agent.zip")
    head, y, losses = Head(agent.policy, compute), X[..., :3].tanh(), []
    optimizer = agent.policy.get_submodule(owner).optimizer
    torch.onnx.export(head, (X[0],), folder / "graph.onnx", input_names=["x"], do_constant_folding=False, dynamo=False)
    for step in range(DONE, STEPS):
        optimizer.zero_grad()
        loss = F.mse_loss(head(X[step]), y[step])
        loss.backward()
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], getattr(agent, "max_grad_norm", 1e9))
        optimizer.step()
        losses.append(loss.item())
    case = {"refused": refused} if refused else {"shows": ["--clip-global-norm", "--schedule", "--param-names"]}
    finish(folder, "agent.zip", losses, args, data={"x": X, "y": y}, loss="mse", **case)


record("ppo", sb3.PPO, actor_and_critic, n_steps=16, batch_size=8, max_grad_norm=0.2)
record("a2c", sb3.A2C, actor_and_critic, policy={"optimizer_class": RMSpropTFLike, "optimizer_kwargs": {"eps": 0.1}})
record("dqn", sb3.DQN, lambda policy, x: policy.q_net.q_net(x), learning_starts=4, target_update_interval=1)
record(
    "sac",
    sb3.SAC,
    lambda policy, x: policy.actor.mu(hidden := policy.actor.latent_pi(x)) + policy.actor.log_std(hidden),
    "actor",
    ["--ignore-key", "critic.optimizer", "--ignore-key", "ent_coef_optimizer"],
    learning_starts=4,
)
record(
    "function", sb3.A2C, actor_and_critic, args=["--schedule", "hold"], refused="function", learning_rate=lambda _: 3e-3
)
