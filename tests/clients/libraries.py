"""diffusers, peft, trl, timm, torchvision's detectors and torchmetrics."""

import datasets
import diffusers
import peft
import pytest
import timm
import tokenizers
import torch
import torchmetrics
import torchvision
import transformers
import trl

import scripts
from clients.steps import assert_trains_as_eager
from models import assert_as_eager, assert_close, randn

pytestmark = pytest.mark.filterwarnings("ignore::torch_xla.PerformanceWarning")

IDS = torch.randint(3, 32, (2, 8), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 32}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))


def test_a_diffusion_unet():
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )
    scheduler = diffusers.DDPMScheduler()

    def loss_of(model, batch):
        images, noise, times, text = batch
        return (
            (model(scheduler.add_noise(images, noise, times), times, text).sample - noise)
            .square()
            .mean()
        )

    batch = randn(2, 4, 8, 8), randn(2, 4, 8, 8, seed=1), torch.tensor([10, 700]), randn(2, 3, 8)
    assert_trains_as_eager(unet, batch, loss_of)


def test_a_diffusion_autoencoder():
    model = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    assert_trains_as_eager(
        model, randn(2, 3, 8, 8), lambda own, x: (own(x).sample - x).abs().mean()
    )


@pytest.mark.parametrize("uses_dora", [False, True])
def test_lora(uses_dora):
    model = peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM", use_dora=uses_dora))
    assert_trains_as_eager(model, IDS, lambda own, ids: own(input_ids=ids, labels=ids).loss)


@pytest.mark.parametrize("name", ["resnet10t", "test_efficientnet", "test_vit", "test_convnext"])
def test_timm(name):
    model = timm.create_model(name, num_classes=3)
    size = model.pretrained_cfg["input_size"] if "vit" in name else (3, 64, 64)
    batch = randn(4, *size), torch.tensor([0, 2, 1, 1])
    assert_trains_as_eager(
        model, batch, lambda own, xy: torch.nn.functional.cross_entropy(own(xy[0]), xy[1])
    )


@pytest.mark.parametrize("name", ["FasterRCNN", "RetinaNet", "FCOS", "MaskRCNN"])
def test_a_detector(name):
    detection = torchvision.models.detection
    backbone = torch.nn.Conv2d(3, 32, 8, 8)
    backbone.out_channels = 32
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    options = {"anchor_generator": anchors}
    if "RCNN" in name:
        # So many that every box is taken, whatever the device draws.
        options = {"rpn_anchor_generator": anchors, "box_batch_size_per_image": 512}
    model = getattr(detection, name)(backbone, num_classes=3, min_size=32, max_size=32, **options)
    target = {
        "boxes": torch.tensor([[7.0, 9, 23, 25]]),
        "labels": torch.tensor([2]),
        "masks": (randn(1, 32, 32) > 0).byte(),
    }
    batch = [randn(3, 32, 32).sigmoid()], [target]
    assert_trains_as_eager(model, batch, lambda own, given: sum(own(*given).values()))
    with torch.autocast("xla"):
        losses = model.to("xla")(
            [batch[0][0].to("xla")], [{k: v.to("xla") for k, v in target.items()}]
        )
    sum(losses.values()).backward()
    assert_close(sum(losses.values()), sum(model.cpu()(*batch).values()), 0.05)


def test_metrics():
    def measure(device):
        task = {"task": "multiclass", "num_classes": 4}
        kinds = "Accuracy", "F1Score", "AUROC", "ConfusionMatrix", "CalibrationError"
        metrics = torchmetrics.MetricCollection(
            [getattr(torchmetrics, each)(**task) for each in kinds]
        )
        metrics, correlation = metrics.to(device), torchmetrics.PearsonCorrCoef().to(device)
        for seed in range(2):
            scores = randn(32, 4, seed=seed).to(device)
            metrics.update(scores.softmax(1), randn(32, 4, seed=9).argmax(1).to(device))
            correlation.update(scores[:, 0], scores.sum(1))
        return metrics.compute(), correlation.compute()

    assert_as_eager(measure, 1e-4)


def fine_tune(method, folder):
    """Run as a script, since the variables decide a trainer's device once for a process."""
    torch.manual_seed(0)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(32)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="1", eos_token="2"
    )
    texts = [" ".join(map(str, row[: 4 + i])) + " " for i, row in enumerate(IDS.tolist() * 2)]
    columns, models = {"text": texts}, {"model": llama()}
    if method == "DPO":
        columns = {"prompt": texts, "chosen": texts[::-1], "rejected": texts}
        models["ref_model"] = llama()
    config = getattr(trl, f"{method}Config")(
        folder,
        max_steps=2,
        per_device_train_batch_size=2,
        learning_rate=1e-2,
        bf16=False,
        report_to=[],
    )
    trainer = getattr(trl, f"{method}Trainer")(
        **models,
        args=config,
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=tokenizer,
    )
    loss = trainer.train().training_loss
    print("result:", next(trainer.model.parameters()).device.type, loss)


@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_trl(method, tmp_path):
    source = f"from clients.libraries import fine_tune; fine_tune({method!r}, {str(tmp_path)!r})"
    results = []
    for uses_xla in (0, 1):
        with scripts.Script(
            "-c", source, USE_TORCH_XLA=uses_xla, PYTHONPATH=scripts.__file__.rpartition("/")[0]
        ) as run:
            assert run.finish(300) == 0
            results.append(run.output.rpartition("result:")[2].split()[:2])
    assert [device for device, _ in results] == ["cpu", "xla"]
    assert float(results[1][1]) == pytest.approx(float(results[0][1]), rel=1e-3)
