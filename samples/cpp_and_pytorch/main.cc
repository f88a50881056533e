// A small runtime with AdamW, a warm-up, clipping and two groups. It prints the loss of each step up to STOP.
//
//   two_layers DATA.txt MODEL.onnx STOP OUT.onnx [IN.onnx]
#include <Eigen/Core>
#include <array>
#include <fstream>
#include <iostream>
#include <onnx_resume.hpp>

namespace {

constexpr int kInputs = 4, kHidden = 4, kOutputs = 2, kBatch = 8;
constexpr double kBeta1 = 0.9, kBeta2 = 0.99, kEpsilon = 1e-8, kClip = 0.5, kWarmup = 16, kFirstShare = 0.1;

using Matrix = Eigen::MatrixXf;

struct Weight {
  std::string name;
  Matrix value;  // A matrix is inputs by outputs, and a bias is a column.
  bool is_bias = false;
  Matrix m = Matrix::Zero(value.rows(), value.cols());
  Matrix v = m;
  Matrix gradient = m;

  double peak_rate() const { return is_bias ? 0.02 : 0.05; }
  double decay() const { return is_bias ? 0 : 0.1; }
};
using Weights = std::array<Weight, 4>;

Weights NewWeights() {
  return {{{"w1", Matrix::Random(kInputs, kHidden)},
           {"b1", Matrix::Zero(kHidden, 1), true},
           {"w2", Matrix::Random(kHidden, kOutputs)},
           {"b2", Matrix::Zero(kOutputs, 1), true}}};
}

// Returns the mean squared error.
float Backward(Weights& weights, const Matrix& x, const Matrix& y) {
  auto& [w1, b1, w2, b2] = weights;
  const Matrix hidden = (x.lazyProduct(w1.value).rowwise() + b1.value.col(0).transpose()).array().tanh();
  const Matrix error = (hidden.lazyProduct(w2.value).rowwise() + b2.value.col(0).transpose()) - y;
  const Matrix outer = error * (2.0F / static_cast<float>(error.size()));
  const Matrix inner = outer.lazyProduct(w2.value.transpose()).array() * (1 - hidden.array().square());
  w1.gradient = x.transpose().lazyProduct(inner);
  b1.gradient = inner.colwise().sum().transpose();
  w2.gradient = hidden.transpose().lazyProduct(outer);
  b2.gradient = outer.colwise().sum().transpose();
  return error.array().square().mean();
}

void Update(Weights& weights, int64_t step) {
  double squares = 0;
  for (const Weight& w : weights) squares += w.gradient.squaredNorm();
  const double clipped = std::min(1.0, kClip / std::sqrt(squares));
  const auto done = static_cast<double>(step);
  for (Weight& w : weights) {
    const double rate = w.peak_rate() * std::lerp(kFirstShare, 1, std::min(done / kWarmup, 1.0));
    w.m = kBeta1 * w.m + (1 - kBeta1) * clipped * w.gradient;
    w.v = kBeta2 * w.v + (1 - kBeta2) * clipped * clipped * w.gradient.cwiseAbs2();
    const Matrix root = (w.v / (1 - std::pow(kBeta2, done + 1))).array().sqrt() + kEpsilon;
    w.value = (1 - rate * w.decay()) * w.value - rate / (1 - std::pow(kBeta1, done + 1)) * w.m.cwiseQuotient(root);
  }
}

// The runtime's own update, on the small tensors with which onnx-resume proves the description below.
void UpdateForProof(int64_t step, const onnx_resume::Tensors& tensors) {
  const auto view = [&](const std::string& name) { return *tensors.at(name).Matrix<float>(); };
  Weights weights = NewWeights();
  for (Weight& w : weights)
    w = {w.name, view(w.name), w.is_bias, view(w.name + "/m"), view(w.name + "/v"), view("gradient/" + w.name)};
  Update(weights, step);
  for (const Weight& w : weights) {
    view(w.name) = w.value;
    view(w.name + "/m") = w.m;
    view(w.name + "/v") = w.v;
  }
}

onnx_resume::Host List(Weights& weights, int64_t& step, const char* graph) {
  const onnx_resume::Spec adam{"adam", {{"beta1", kBeta1}, {"beta2", kBeta2}, {"epsilon", kEpsilon}}};
  const onnx_resume::Spec warmup{"ramp", {{"steps", kWarmup}, {"from", kFirstShare}, {"to", 1}}};
  onnx_resume::Optimizer optimizer{.groups = {}, .transforms = {{"clip_global_norm", {{"limit", kClip}}}}};
  for (const Weight* like : {&weights[0], &weights[1]})
    optimizer.groups.push_back({{}, adam, {like->peak_rate(), {warmup}}, {"rate_scaled", {like->decay()}}});

  onnx_resume::Host host(step);
  for (Weight& w : weights) {
    if (w.is_bias) {
      host.Weight(w.name, w.value.col(0)).Slot("m", w.m.col(0)).Slot("v", w.v.col(0));
    } else {
      host.Weight(w.name, w.value, "io").Slot("m", w.m).Slot("v", w.v);
    }
    optimizer.groups[w.is_bias].weights.push_back(w.name);
  }
  return host.Optimizer(optimizer).Graph(graph, "mse").ProveWith(UpdateForProof);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 5 && argc != 6) return std::cerr << "usage: two_layers DATA.txt MODEL.onnx STOP OUT.onnx [IN.onnx]\n", 2;
  Weights weights = NewWeights();
  int64_t step = 0;
  if (argc == 6) List(weights, step, argv[2]).Restore(argv[5]).OrExit();

  std::ifstream data(argv[1]);
  Matrix rows(kBatch, kInputs + kOutputs);
  for (int64_t batch = 0; step < std::stoi(argv[3]); ++batch) {
    for (float& value : rows.reshaped<Eigen::RowMajor>()) data >> value;
    if (batch < step) continue;
    std::cout << Backward(weights, rows.leftCols(kInputs), rows.rightCols(kOutputs)) << '\n';
    Update(weights, step++);
  }
  List(weights, step, argv[2]).Save(argv[4]).OrExit();
  return data ? 0 : 1;
}
