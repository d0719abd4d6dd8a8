"""Joins the ranks' checkpoints of XlaFullyShardedDataParallel into one file."""

import argparse

from torch_xla.distributed.fsdp.state_dict_utils import consolidate_sharded_model_checkpoints


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ckpt_prefix", required=True, help="the start of the files' paths")
    parser.add_argument("--ckpt_suffix", default="*.pth", help="a pattern for the rest")
    parser.add_argument("--save_path", default="", help="by default PREFIX_consolidated.pth")
    try:
        print(consolidate_sharded_model_checkpoints(**vars(parser.parse_args()))[1])
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
