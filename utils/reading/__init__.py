"""The steps by which a reply is read as a careful person would read it.

`tellback.utils.answers` and `tellback.utils.numbers` put them to use. Every pattern here runs in
time linear in the reply, and no reply is ever evaluated as code.
"""
