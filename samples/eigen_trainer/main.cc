// Fits a linear model with Eigen, writes the run half way, reads it back, and prints the losses that follow.
#include <Eigen/Core>
#include <fstream>
#include <iostream>
#include <onnx_resume.hpp>

namespace {

constexpr int kInputs = 4, kOutputs = 2, kBatch = 8, kSteps = 20;
constexpr float kRate = 0.1F, kBeta = 0.9F, kNu = 0.7F;

struct Model {
  Eigen::MatrixXf weights = Eigen::MatrixXf::Zero(kInputs, kOutputs);
  Eigen::MatrixXf average = weights;
  int64_t step = 0;

  float Step(std::istream& data) {
    Eigen::MatrixXf rows(kBatch, kInputs + kOutputs);
    for (float& value : rows.reshaped<Eigen::RowMajor>()) data >> value;
    const Eigen::MatrixXf error = rows.leftCols(kInputs).lazyProduct(weights) - rows.rightCols(kOutputs);
    const Eigen::MatrixXf gradient =
        rows.leftCols(kInputs).transpose().lazyProduct(error) * (2.0F / (kBatch * kOutputs));
    average = kBeta * average + (1 - kBeta) * gradient;
    weights -= kRate * ((1 - kNu) * gradient + kNu * average);
    ++step;
    return error.array().square().mean();
  }

  // The one list, which both saves and restores.
  onnx_resume::Host List(const char* graph) {
    onnx_resume::Host host(step);
    host.Weight("weights", weights, "io").Slot("average", average).Graph(graph, "mse");
    return host.Optimizer({.groups = {{{"weights"}, {"qhm", {{"beta", kBeta}, {"nu", kNu}}}, {kRate}}}});
  }
};

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return std::cerr << "usage: eigen_trainer DATA.txt MODEL.onnx RUN.onnx\n", 2;
  onnx_resume::Status::Of(onnx_resume_plugin_init()).OrExit();
  std::ifstream data(argv[1]);
  Model model, restored;
  while (model.step < kSteps / 2) model.Step(data);
  model.List(argv[2]).Save(argv[3]).OrExit();

  restored.List(argv[2]).Restore(argv[3]).OrExit();
  while (restored.step < kSteps) std::cout << restored.Step(data) << '\n';
  return data ? 0 : 1;
}
