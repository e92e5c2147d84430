"""Every limit that the router puts on its clients. docs/api.md states them all."""

# One request
MAX_HEADER_BYTES = 64 << 10
MAX_BODY_BYTES = 8 << 20
MAX_JSON_NODES = 250_000  # strings, keys, lists and objects; numbers are limited only by the body's size
MAX_CHOICES = 1024  # prompts times n
MAX_SAMPLES = 128  # n
MAX_MESSAGES = 8192  # also for the items in the input of /v1/responses
MAX_MESSAGE_PARTS = 16_384  # over all messages: tool calls, or a translated API's content blocks
MAX_STOP_STRINGS = 32
MAX_STOP_STRING_LENGTH = 256
MAX_STOP_TOKEN_IDS = 256
MAX_LOGIT_BIASES = 1024
MAX_ALLOWED_TOKEN_IDS = 1024
MAX_BAD_WORDS = 128
MAX_BAD_WORD_LENGTH = 128
MAX_TOOLS = 512  # that the model can call
MAX_DECLARED_TOOLS = 8192  # including tools that are deferred until a tool search finds them
MAX_TOOL_NAME_LENGTH = 128
MAX_TOOL_VALUES = 100_000  # in the JSON of all tools, and of all documents
MAX_TOOL_DEPTH = 64  # of that JSON; some chat templates indent it, so its text grows with its depth too
MAX_GRAMMAR_BYTES = 256 << 10  # the JSON of a schema or a grammar, and of the tools whose calls are constrained
MAX_EXPANDED_GRAMMAR_BYTES = 4 << 20  # of the grammar that is made from them
MAX_GRAMMAR_SECONDS = 2.0  # of CPU time to compile it, and to check an answer for what it cannot enforce
MAX_GRAMMAR_MEMORY = 512 << 20  # likewise
# Digits before and after the decimal point of a number in a constrained answer, unless its schema's bounds need more.
# Every 64-bit integer and every double fits, as Python or JavaScript prints it.
MAX_INTEGER_DIGITS = 21
MAX_FRACTION_DIGITS = 24
MAX_CACHE_SALT_LENGTH = 1024
MAX_REQUEST_ID_LENGTH = 512
MAX_TOP_LOGPROBS = 20
MAX_PROMPT_LOGPROBS = 2_000_000
MAX_TOKENIZE_TOKENS = 1 << 18  # for /tokenize and /detokenize, unless the context is longer
MAX_TEXT_CHARACTERS = 1 << 20  # in one text; tokenizing takes about 100 bytes of memory per character
MAX_CHARACTERS_PER_TOKEN = 8  # a long context raises the limit above to this many characters per token
MAX_VLLM_FIELDS = 256  # top-level fields, which are copied for each choice; vLLM knows about a hundred
MAX_VLLM_FIELD_NAME_LENGTH = 128

# One request's images
MAX_IMAGE_BODY_BYTES = 64 << 20  # a body with its images, if the model takes any; likewise all that its URLs fetch
MAX_IMAGES = 1000
MAX_IMAGE_BYTES = 32 << 20  # of one file
MAX_IMAGE_PIXELS = 80_000_000
MAX_IMAGE_SIDE = 65_535
MAX_REQUEST_PIXELS = 4_000_000_000
MAX_IMAGE_URL_LENGTH = 8192  # other than a data URL
MAX_IMAGE_REDIRECTS = 5
IMAGE_FETCH_SECONDS = 20.0

# All clients together
MAX_CONNECTIONS = 8192
MAX_HANDSHAKES = 512  # TLS handshakes under way in one router
MAX_HELD_BYTES = 256 << 20  # uploads, prompts, and output that has not been sent
MAX_HELD_BYTES_WITH_IMAGES = 2 << 30  # the same, if the model takes images
IMAGE_DECODE_THREADS = 4  # in each router; the largest image takes about 700 MB while it is decoded
MAX_TOKEN_CACHE_BYTES = 64 << 20  # recent prompts' text and ids, in each router for each model version

# How long the router waits for a client
IDLE_SECONDS = 75.0  # for a request's headers; longer than the 60 s that proxies commonly keep an idle connection
UPLOAD_SECONDS = 60.0  # for its whole body
UNREAD_SECONDS = 60.0  # for it to read any more of its response
