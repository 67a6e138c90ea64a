"""datatrove's `DocumentTokenizer`, with a process for each core and no shuffling.

Usage: datatrove_tokenize.py FOLDER TOKENIZER_JSON EOS OUTPUT PROCESSES

Small batches on one thread a process are about a tenth faster than its defaults, and take less memory.
"""

import os
import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

if __name__ == "__main__":
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    folder, tokenizer, eos, output, processes = sys.argv[1:]
    steps = [
        JsonlReader(folder),
        DocumentTokenizer(output, tokenizer, eos_token=eos, shuffle_documents=False, batch_size=8),
    ]
    LocalPipelineExecutor(steps, tasks=int(processes), logging_dir=f"{output}/logs").run()
