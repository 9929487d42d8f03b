"""Tiny random `transformers` detectors, saved as a user's folder would be."""

import json

import torch

LABELS = {0: "N/A", 1: "Person", 2: "horse", 3: "cow"}
RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
TRANSFORMER = {
    **{"d_model": 32, "num_queries": 6, "encoder_layers": 1, "decoder_layers": 1},
    **{"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "encoder_attention_heads": 2, "decoder_attention_heads": 2},
}
SETTINGS = {
    "detr": TRANSFORMER | {"backbone_config": RESNET | {"out_indices": [4]}},
    "conditional_detr": TRANSFORMER | {"backbone_config": RESNET | {"out_indices": [4]}},
    "rt_detr": TRANSFORMER
    | {"backbone_config": RESNET | {"model_type": "rt_detr_resnet", "out_indices": [2, 3, 4]}}
    | {"encoder_in_channels": [8, 16, 16], "encoder_hidden_dim": 32, "decoder_in_channels": [32, 32, 32]},
    "yolos": {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    | {"image_size": [64, 64], "num_detection_tokens": 6},
}


def save_tiny_detector(folder, model_type="detr", always=None):
    """Save a detector of that family, and give it. A DETR that `always` sees some class does so in the middle."""
    from transformers import AutoConfig, AutoModelForObjectDetection

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = AutoConfig.for_model(model_type, id2label=LABELS, **json.loads(json.dumps(SETTINGS[model_type])))
        model = AutoModelForObjectDetection.from_config(config).eval().requires_grad_(False)
        for parameter in model.parameters():  # so that the queries differ
            parameter += 0.1 * torch.randn_like(parameter)
    if always is not None:
        for layer in (model.class_labels_classifier, model.bbox_predictor.layers[-1]):
            layer.weight.zero_()
            layer.bias.zero_()
        model.class_labels_classifier.bias[[name.lower() for name in LABELS.values()].index(always)] = 10
    model.save_pretrained(folder)
    size = {"height": 64, "width": 64} if model_type == "rt_detr" else {"shortest_edge": 64, "longest_edge": 128}
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": size}))
    return model
