"""Quantizes a language model with auto-round, the peer in `benchmarks.tuning`."""

import argparse
from pathlib import Path

import auto_round
import torch
import transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "--out", "--calibration"):
        parser.add_argument(name)
    for name in ("--bits", "--group-size", "--samples", "--length"):
        parser.add_argument(name, type=int)
    parser.add_argument("--float32", action="store_true")
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer.encode(Path(args.calibration).read_text("utf-8"), add_special_tokens=False)
    windows = torch.tensor(ids[: args.samples * args.length]).reshape(args.samples, 1, args.length)
    dtype = torch.float32 if args.float32 else "auto"
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    run = auto_round.AutoRound(
        model,
        tokenizer,
        bits=args.bits,
        group_size=args.group_size,
        sym=True,
        dataset=[*windows],
        nsamples=args.samples,
        seqlen=args.length,
        amp=not args.float32,
        device_map="cpu",
    )
    rounded, _ = run.quantize()
    # Its weights as floats, so that the score does not depend on a kernel for its format.
    plain = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    plain.load_state_dict({name: rounded.state_dict()[name] for name in plain.state_dict()})
    plain.save_pretrained(args.out)


if __name__ == "__main__":
    main()
