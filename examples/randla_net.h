// RandLA-Net, for point-cloud segmentation. Features are (batch, channels, points, 1).
#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>

#include <cstdint>
#include <string>
#include <vector>

namespace randla {

namespace nn = torch::nn;
using torch::Tensor;

constexpr std::int64_t kNeighbours = 16;
constexpr std::int64_t kClasses = 19;
constexpr double kSlope = 0.2;

/// The indices of one level of the encoder.
struct Level {
  Tensor neighbours;
  Tensor pooling;
  Tensor upsampling;
};

struct Batch {
  Tensor points;
  Tensor labels;
  std::vector<Level> levels;
};

inline Batch random_batch(std::int64_t size, std::int64_t points, torch::Device device) {
  const auto indices = torch::dtype(torch::kLong).device(device);
  Batch batch{torch::rand({size, points, 3}, device),
              torch::randint(kClasses, {size, points}, indices),
              {}};
  for (int level = 0; level < 4; ++level, points /= 4) {
    batch.levels.push_back({torch::randint(points, {size, points, kNeighbours}, indices),
                            torch::randint(points, {size, points / 4, kNeighbours}, indices),
                            torch::randint(points / 4, {size, points, 1}, indices)});
  }
  return batch;
}

/// (batch, channels, points, 1) and (batch, rows, k) give (batch, channels, rows, k).
inline Tensor gather_points(const Tensor& features, const Tensor& indices) {
  return features.expand({-1, -1, -1, indices.size(2)})
      .gather(2, indices.unsqueeze(1).expand({-1, features.size(1), -1, -1}));
}

template <typename Convolution>
class BasicMlp : public nn::Module {
 public:
  BasicMlp(std::int64_t inputs, std::int64_t outputs, bool activates = true)
      : convolution_(register_module("convolution", Convolution(inputs, outputs, 1))),
        norm_(register_module("norm", nn::BatchNorm2d(outputs))),
        activates_(activates) {}

  Tensor forward(const Tensor& features) {
    Tensor result = norm_(convolution_(features));
    return activates_ ? torch::leaky_relu_(result, kSlope) : result;
  }

 private:
  Convolution convolution_;
  nn::BatchNorm2d norm_;
  bool activates_;
};

using Mlp = BasicMlp<nn::Conv2d>;
using TransposedMlp = BasicMlp<nn::ConvTranspose2d>;

/// A module that numbers its children.
class Parent : public nn::Module {
 protected:
  template <typename Child, typename... Arguments>
  std::shared_ptr<Child> add(Arguments... arguments) {
    return register_module(std::to_string(children().size()),
                           std::make_shared<Child>(arguments...));
  }
};

class AttentivePooling : public Parent {
 public:
  AttentivePooling(std::int64_t inputs, std::int64_t outputs)
      : score_(add<nn::LinearImpl>(inputs, inputs)), mlp_(add<Mlp>(inputs, outputs)) {}

  Tensor forward(const Tensor& features, const Tensor& code, const Tensor& neighbours) {
    const Tensor joined = torch::cat({gather_points(features, neighbours), code}, 1);
    Tensor scores = score_->forward(joined.permute({0, 2, 3, 1}));
    scores = scores.softmax(2).permute({0, 3, 1, 2});
    return mlp_->forward((scores * joined).sum(3, true));
  }

 private:
  std::shared_ptr<nn::LinearImpl> score_;
  std::shared_ptr<Mlp> mlp_;
};

class LocalAggregation : public Parent {
 public:
  LocalAggregation(std::int64_t inputs, std::int64_t width)
      : narrow_(add<Mlp>(inputs, width / 2)),
        encode_(add<Mlp>(10, width / 2)),
        encode_again_(add<Mlp>(width / 2, width / 2)),
        widen_(add<Mlp>(width, 2 * width, false)),
        shortcut_(add<Mlp>(inputs, 2 * width, false)),
        pool_(add<AttentivePooling>(width, width / 2)),
        pool_again_(add<AttentivePooling>(width, width)) {}

  Tensor forward(const Tensor& features, const Tensor& xyz, const Tensor& neighbours) {
    Tensor code = encode_->forward(positions(xyz, neighbours));
    Tensor pooled = pool_->forward(narrow_->forward(features), code, neighbours);
    code = encode_again_->forward(code);
    pooled = widen_->forward(pool_again_->forward(pooled, code, neighbours));
    return torch::leaky_relu(pooled + shortcut_->forward(features), kSlope);
  }

 private:
  static Tensor positions(const Tensor& xyz, const Tensor& neighbours) {
    const Tensor around = gather_points(xyz, neighbours);
    const Tensor centre = xyz.expand_as(around);
    const Tensor offset = centre - around;
    return torch::cat({offset.square().sum(1, true).sqrt(), offset, centre, around}, 1);
  }

  std::shared_ptr<Mlp> narrow_, encode_, encode_again_, widen_, shortcut_;
  std::shared_ptr<AttentivePooling> pool_, pool_again_;
};

class NetImpl : public Parent {
 public:
  Tensor forward(const Batch& batch) {
    const Tensor xyz = batch.points.transpose(1, 2).unsqueeze(3);
    Tensor features =
        stem_norm_->forward(stem_->forward(batch.points).transpose(1, 2).unsqueeze(3));
    torch::leaky_relu_(features, kSlope);
    std::vector<Tensor> skips;
    for (std::size_t index = 0; index < encoder_.size(); ++index) {
      const Level& level = batch.levels[index];
      features =
          encoder_[index]->forward(features, xyz.narrow(2, 0, features.size(2)), level.neighbours);
      if (skips.empty()) skips.push_back(features);
      features = std::get<0>(gather_points(features, level.pooling).max(3, true));
      skips.push_back(features);
    }
    features = middle_->forward(features);
    for (const auto& layer : decoder_) {
      skips.pop_back();
      const Tensor& nearest = batch.levels[skips.size() - 1].upsampling;
      features = layer->forward(torch::cat({skips.back(), gather_points(features, nearest)}, 1));
    }
    for (const auto& layer : head_) features = layer->forward(features);
    return classify_->forward(torch::dropout(features, 0.5, is_training())).squeeze(3);
  }

 private:
  std::shared_ptr<nn::LinearImpl> stem_ = add<nn::LinearImpl>(3, 8);
  std::shared_ptr<nn::BatchNorm2dImpl> stem_norm_ = add<nn::BatchNorm2dImpl>(8);
  std::vector<std::shared_ptr<LocalAggregation>> encoder_{
      add<LocalAggregation>(8, 16), add<LocalAggregation>(32, 64), add<LocalAggregation>(128, 128),
      add<LocalAggregation>(256, 256)};
  std::shared_ptr<Mlp> middle_ = add<Mlp>(512, 512);
  std::vector<std::shared_ptr<TransposedMlp>> decoder_{
      add<TransposedMlp>(768, 256), add<TransposedMlp>(384, 128), add<TransposedMlp>(160, 32),
      add<TransposedMlp>(64, 32)};
  std::vector<std::shared_ptr<Mlp>> head_{add<Mlp>(32, 64), add<Mlp>(64, 32)};
  std::shared_ptr<nn::Conv2dImpl> classify_ = add<nn::Conv2dImpl>(32, kClasses, 1);
};

TORCH_MODULE(Net);

inline Tensor loss(const Tensor& logits, const Batch& batch) {
  return torch::cross_entropy_loss(logits.transpose(1, 2).reshape({-1, kClasses}),
                                   batch.labels.flatten());
}

}  // namespace randla
