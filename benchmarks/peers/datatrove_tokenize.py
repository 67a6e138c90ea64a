"""datatrove's `DocumentTokenizer`, with a process for each core and no shuffling.

Usage: datatrove_tokenize.py FOLDER TOKENIZER_JSON EOS OUTPUT PROCESSES
"""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

if __name__ == "__main__":
    folder, tokenizer, eos, output, processes = sys.argv[1:]
    steps = [
        JsonlReader(folder),
        DocumentTokenizer(output, tokenizer, eos_token=eos, shuffle_documents=False),
    ]
    LocalPipelineExecutor(steps, tasks=int(processes), logging_dir=f"{output}/logs").run()
