"""`gapless`: entries are synced to disk before they are sent, and kept until acknowledged.

An entry passes through these modules, in this order:

`recorder`
    Masks what the agent reports, and cuts long text into entries.
`log`
    Holds one lifetime's entries, numbers them, and writes them in groups.
`segments`, `disk`
    The file format with its recovery, and the blocking calls.
`spool`
    Holds every log that is not finished, and says which have something to send.
`uploader`
    Sends entries over the current link, and acknowledges them to their log.
"""
